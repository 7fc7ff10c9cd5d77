"""Checks, once for each adapter and driver, that the guard and the prelude's functions survive its compiler.

Metal compiles with fast-math, which may take every float to be finite and regroup sums. The cases are what training
relies on. They leave out subnormal numbers, the sign of zero and the last digits, in which sound GPUs differ.
"""

from __future__ import annotations

import math
import platform
from collections.abc import Callable, Mapping, Sequence
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np

from ...codegen import render
from ...codegen.wgsl.shader import FORMS, with_prelude
from ...disk import Record, build
from ...errors import DeviceError
from ...resources import installed_version

_THREADS = 8
_TOLERANCE = 1e-4  # relative
_NEGLIGIBLE = 1e-30

# Runs one workgroup of a shader on a buffer with those contents, and gives the buffer back.
Run = Callable[[str, np.ndarray], np.ndarray]


class _Check(NamedTuple):
    name: str
    expression: str  # of a and b
    expected: Callable[[Any, Any], Any]  # in float64
    a: Sequence[float]
    b: Sequence[float] = (1,)


def _function(name: str, expected: Callable[[Any], Any], *a: float) -> _Check:
    return _Check(name, f"{name}_f32(a)", lambda a, _: expected(a), a)


def _operator(name: str, expected: Callable[[Any, Any], Any], *pairs: tuple[float, float]) -> _Check:
    return _Check(name, f"{name}_f32(a, b)", expected, *zip(*pairs))


_SPECIAL = 2, -3, nan, inf, -inf
_ORDERED = (1, 2), (2, 1), (2, 2), (nan, 1), (1, nan), (-inf, 1), (inf, inf), (nan, nan)
_DIVIDED = (7.5, 2), (-7.5, 2), (1e7, 0.3), (6, -3), (1, 0)
_CHECKS = [
    _Check(
        "the guard's test of gradients",
        "isnan_f32(sqrt_f32(where_f32(isfinite_f32(a), a * a, nan) + b))",
        lambda a, _: ~np.isfinite(a),
        _SPECIAL,
    ),
    _Check(
        "the guard's test of the loss", "isfinite_f32(a * b)", lambda a, b: abs(a * b) < 1e38, (*_SPECIAL, 1e36), [1e5]
    ),
    _Check(
        "the guard's choice of the old weight",
        "where_f32(isfinite_f32(b), a - b, a)",
        lambda a, b: np.where(np.isfinite(b), a - b, a),
        [5],
        _SPECIAL,
    ),
    _Check("inf - inf", "isnan_f32(a - b)", lambda a, b: np.isnan(a - b), _SPECIAL, [inf]),
    _Check(
        "a masked score",
        "exp_f32(where_f32(lt_f32(a, b), a, minus_inf) - b)",
        lambda a, b: np.exp(a - b) * (a < b),
        (-2, 3),
    ),
    _Check("a test for -inf", "eq_f32(a + b, minus_inf)", lambda a, _: a == -inf, _SPECIAL),
    _Check("the start of a maximum", "max_f32(minus_inf, min_f32(inf, a))", lambda a, _: a, _SPECIAL),
    _Check("a difference of large scores", "difference(a, b) - one", lambda a, b: a - b - 1, (-1e9, 3), (-1e9, 5)),
    _operator("eq", np.equal, *_ORDERED),
    _operator("lt", np.less, *_ORDERED),
    _operator("le", np.less_equal, *_ORDERED),
    _operator("max", np.maximum, *_ORDERED),
    _operator("min", np.minimum, *_ORDERED),
    _operator("mod", np.mod, *_DIVIDED),
    _operator("floordiv", np.floor_divide, *_DIVIDED),
    _operator("pow", np.power, (2, 0.5), (-2, 3), (0.999, 1000), (0, 0.5), (3, -2), (-2, 0.5)),
    _function("exp", np.exp, 0, 1, -20, 20, -1e9, -inf),
    _function("sqrt", np.sqrt, 0, 2, 1e-20, 1e20),
    _function("rsqrt", lambda a: a**-0.5, 2, 1e-20, 1e20),
    _function("log", np.log, 1, 1.00001, 1e-35, 1e30, 0, -1, inf),
    _function("log1p", np.log1p, 1e-12, 1e-6, -0.5, 3),
    _function("expm1", np.expm1, 1e-6, -0.3, 2, -100),
    _function("tanh", np.tanh, 1e-6, -0.5, 100, -inf),
    _function("sigmoid", lambda a: 1 / (1 + np.exp(-a)), 0, -20, 200, -200),
    _function("softplus", lambda a: np.logaddexp(a, 0), 0, -20, 200, -200),
    _function("erf", np.vectorize(math.erf), 1e-6, -0.9, 1.5, 100),
    _function("sin", np.sin, 1e-6, -2, 355, 6000, 1e9, inf),
    _Check("float16", "to_float32_f16(i32(a))", lambda a, _: a.astype(np.uint16).view(np.float16), (1, 0xC100, 0x7C00)),
]


def _failures(form: str, run: Run) -> list[str]:
    code = render("wgsl/arithmetic.wgsl", {"expressions": [x.expression for x in _CHECKS], "threads": _THREADS})
    operands = np.array([[np.resize(x.a, _THREADS), np.resize(x.b, _THREADS)] for x in _CHECKS], np.float32)
    pairs = np.ascontiguousarray(operands.swapaxes(1, 2))
    results = run(with_prelude(code, form), pairs).view(np.float32).reshape(pairs.shape)[..., 0]
    failures = []
    for check, (a, b), found in zip(_CHECKS, operands.astype(np.float64), results):
        with np.errstate(all="ignore"):
            expected = np.asarray(check.expected(a, b), np.float64)
        for i in np.flatnonzero(~np.isclose(found, expected, _TOLERANCE, _NEGLIGIBLE, equal_nan=True))[:1]:
            failures.append(f"{check.name} gives {found[i]:g} for {a[i]:g} and {b[i]:g}, not {expected[i]:g}")
    return failures


def _order(info: Mapping[str, Any]) -> Sequence[str]:
    """Fast-math may spare these cases and still fold others, so Metal gets the safer form if that works."""
    return FORMS[::-1] if info["backend_type"] == "Metal" else FORMS


def sound_form(info: Mapping[str, Any], run: Run) -> str:
    """The form of the prelude that computes rightly on the adapter."""
    record = Record("adapters", (build(), installed_version("wgpu"), platform.platform(), sorted(info.items())))
    if (form := record.read()) in FORMS:
        return str(form)
    failures: list[list[str]] = []
    for form in _order(info):
        failures.append(_failures(form, run))
        if not failures[-1]:
            record.write(form)
            return form
    fewest = min(failures, key=len)
    advice = 'Update the driver, or use device="cpu"'
    raise DeviceError(f"its shader compiler computes wrongly: {'; '.join(fewest)}. {advice}")
