"""Small computations whose results on a device are compared with those of the float64 reference.

Sizes are odd, so that kernels meet their ragged edges. Compiling takes most of the time, so programs are few.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ... import nn
from ...nn.init import seed
from ...ops import Tensor, conv, elementwise, indexing, layout, losses, norms, reductions, segments, sorting
from ...ops.attention import attention
from ...ops.scan import ssm_scan
from ...optim import Adam, AdamW
from ...program import compile
from ...runtime import open_device
from ...tracing.graph import grad
from ...tracing.loops import scan
from ...train import Trainer

_TOLERANCE = 2e-5
_SMALLEST = 2e-38  # devices may flush what is below the normal numbers to 0


class Deviation(NamedTuple):
    """The worst element of a result."""

    error: float
    tolerance: float
    where: str

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance


def _flat(arrays: Iterable[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in arrays])


def _deviation(
    what: str, actual: Any, expected: Any, tolerance: float, scale: Any = None, given: Sequence[np.ndarray] = ()
) -> Deviation:
    """Errors are relative to `scale`, by default the largest number. NaN, infinity and integers must be exact."""
    is_float = np.asarray(expected).dtype.kind == "f"
    actual, expected = (np.ravel(x).astype(np.float64) for x in (actual, expected))
    if scale is None:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=_SMALLEST)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(actual - expected) / scale, nan=np.inf, posinf=np.inf)
    errors[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
    i = int(errors.argmax())
    place = f"({', '.join(str(x[i]) for x in given)})" if given else f"[{i}]"
    return Deviation(float(errors[i]), tolerance * is_float, f"{what}{place} is {actual[i]:.9g}, not {expected[i]:.9g}")


def _both_ways(
    function: Callable[..., dict[str, Tensor]],
    shapes: dict[str, tuple[int, ...]],
    device: str,
    tolerance: float = _TOLERANCE,
    **settings: Any,
) -> Iterator[Deviation]:
    """The function's results on random operands of these shapes, and their gradients."""

    def with_gradients(*operands: Tensor) -> dict[str, Tensor]:
        results = function(**dict(zip(shapes, operands)))
        weigh = np.random.default_rng(1).normal
        total: Any = sum((y * weigh(size=y.shape)).sum() for y in results.values() if y.dtype.is_float)
        return results | {f"the gradient of {name}": x for name, x in zip(shapes, grad(total, operands))}

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes.values()]
    program, expected = compile(with_gradients, device, **settings), compile(with_gradients, "reference")(*arrays)
    yield from (_deviation(name, y, expected[name], tolerance) for name, y in program(*arrays).items())
    for part, why in program.report.on_cpu.items():
        print(f"{part} ran on the CPU: {why}")


def _ids(count: int, size: int) -> np.ndarray:
    return np.random.default_rng(2).integers(count, size=size, dtype=np.int32)


def _map(x: Tensor, y: Tensor, row: Tensor) -> dict[str, Tensor]:
    joined = layout.concat([x[:, ::2], layout.pad(y.T, ((0, 0), (1, 2)))], 1)
    return {"mixed": elementwise.where(x > y.T, x * row, elementwise.tanh(y.T)), "joined": joined}


def _rows(x: Tensor, weight: Tensor, long: Tensor) -> dict[str, Tensor]:
    loss = losses.cross_entropy(long, _ids(long.shape[1], long.shape[0]))
    return {"layer_norm": norms.layer_norm(x, weight), "cross_entropy": loss, "argmax": x.argmax(axis=1)}


def _columns(x: Tensor) -> dict[str, Tensor]:
    return {"max": x.max(axis=0), "logsumexp": reductions.logsumexp(x, 0), "var": reductions.var(x, 0)}


def _matmul(x: Tensor, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    return {"product": elementwise.silu(x @ weight / 16 + bias), "one row": x[:1] @ weight}


def _convolution(image: Tensor, filters: Tensor) -> dict[str, Tensor]:
    return {"conv2d": conv.conv2d(image, filters, padding=1)}


def _attention(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
    return {"attention": attention(q, k, v, causal=True)}


def _scan(x: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> dict[str, Tensor]:
    return {"ssm_scan": ssm_scan(x, elementwise.sigmoid(delta), -elementwise.abs(a), b, c)}


def _scatter(table: Tensor, rows: Tensor) -> dict[str, Tensor]:
    ids = _ids(table.shape[0], rows.shape[0])
    return {"take": indexing.take(table, ids, 0), "segment_sum": segments.segment_sum(rows, ids, table.shape[0])}


def _sort(x: Tensor) -> dict[str, Tensor]:
    return {"sort": sorting.sort(x), "argsort": sorting.argsort(x)}


def _loop(xs: Tensor, weight: Tensor) -> dict[str, Tensor]:
    def step(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return (state := elementwise.tanh(x + state @ weight / 8)), state

    return {"states": scan(step, xs[0], xs)[1]}


_PRODUCT = {"x": (131, 259), "weight": (259, 140), "bias": (140,)}


def _bfloat16(device: str) -> Iterator[Deviation]:
    if open_device(device).target.rounded_flops:
        yield from _both_ways(_matmul, _PRODUCT, device, 2e-2, precision="bfloat16")


class _Function(NamedTuple):
    compute: Callable[..., Tensor]
    tolerance: float  # relative. A GPU's exp is off by up to 3 + 2|x| units in the last place
    absolute: float = _SMALLEST  # where it nears 0 by cancelling, or as a product with a flushed factor


def _each_element(functions: dict[str, _Function], given: Sequence[np.ndarray], device: str) -> Iterator[Deviation]:
    def results(*operands: Tensor) -> dict[str, Tensor]:
        return {name: function.compute(*operands) for name, function in functions.items()}

    actual, expected = (compile(results, where)(*given) for where in (device, "reference"))
    for name, (_, tolerance, absolute) in functions.items():
        with np.errstate(over="ignore"):
            rounded = expected[name].astype(actual[name].dtype)
        scale = np.abs(rounded.astype(np.float64)) + absolute / tolerance
        yield _deviation(name, actual[name], rounded, tolerance, scale, given)


def _functions(device: str) -> Iterator[Deviation]:
    tolerances = {
        1e-6: ("sqrt", "rsqrt", "reciprocal", "relu", "round", "isnan", "isfinite"),
        2e-6: ("log", "log1p", "tanh", "erf", "sin", "cos"),
        2e-5: ("exp", "expm1", "sigmoid", "softplus"),
    }
    functions = {name: _Function(getattr(elementwise, name), x) for x, names in tolerances.items() for name in names}
    functions |= {"silu": _Function(elementwise.silu, 2e-5, 1e-35), "gelu": _Function(elementwise.gelu, 2e-6, 1e-6)}
    sizes = _flat([np.geomspace(1e-37, 1e37, 501), np.linspace(0, 100, 1001), np.linspace(0.999, 1.001, 41), np.inf])
    return _each_element(functions, [_flat([sizes, -sizes, np.nan]).astype(np.float32)], device)


def _operators(device: str) -> Iterator[Deviation]:
    names = "add", "mul", "truediv", "floordiv", "mod", "lt", "ge", "eq", "ne"
    functions = {name: _Function(getattr(operator, name), 1e-6) for name in names}
    functions |= {"pow": _Function(operator.pow, 2e-5), "maximum": _Function(elementwise.maximum, 1e-6)}
    values = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 2.5, 33, -40], np.float32)
    return _each_element(functions, [x.ravel() for x in np.meshgrid(values, values)], device)


def _guard(device: str) -> Iterator[Deviation]:
    """Between two good steps come one with NaN, one with infinity and one that overflows. Those must change nothing."""

    def trained(where: str, values: Iterable[float]) -> tuple[np.ndarray, int]:
        seed(0)
        trainer = Trainer(model := nn.Linear(5, 3), losses.mse_loss, Adam(0.1), where)
        for value in values:
            (x := np.eye(5, dtype=np.float32))[3, 2] = value
            trainer.step(x, np.ones((5, 3), np.float32))
        return _flat(x.numpy() for x in model.parameters()), trainer.skipped

    weights, skipped = trained(device, [1, np.nan, np.inf, 1e30, 2])
    yield _deviation("skipped steps", skipped, 3, 0)
    yield _deviation("weights", weights, trained("reference", [1, 2])[0], _TOLERANCE)


def _losses_and_weights(device: str, threads: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    seed(0)
    model = nn.Sequential(nn.Embedding(29, 32), nn.RMSNorm(32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 29))
    trainer = Trainer(model, losses.cross_entropy, AdamW(1e-2), device, clip_norm=1.0, seed=0, threads=threads)
    tokens = (_ids(29, 8)[:, None] + np.arange(25, dtype=np.int32)) % 29
    history = [float(trainer.step(tokens[:, :-1], tokens[:, 1:])) for _ in range(30)]
    return np.array(history), _flat(x.numpy() for x in model.parameters())


def _training(device: str) -> Iterator[Deviation]:
    yield _deviation("loss", _losses_and_weights(device)[0], _losses_and_weights("reference")[0], 1e-4)


def _determinism(device: str) -> Iterator[Deviation]:
    """On the CPU the second run has another number of threads."""
    first, second = (_losses_and_weights(device, threads)[1] for threads in (None, 3))
    yield _deviation("the second run's weights", second, first, 0)


CHECKS: dict[str, Callable[[str], Iterable[Deviation]]] = {
    "map": partial(_both_ways, _map, {"x": (67, 132), "y": (132, 67), "row": (132,)}),
    "rows": partial(_both_ways, _rows, {"x": (37, 301), "weight": (301,), "long": (5, 9001)}),
    "columns": partial(_both_ways, _columns, {"x": (2501, 70)}),
    "matmul": partial(_both_ways, _matmul, _PRODUCT),
    "bfloat16": _bfloat16,
    "convolution": partial(_both_ways, _convolution, {"image": (2, 8, 13, 11), "filters": (12, 8, 3, 3)}),
    "attention": partial(_both_ways, _attention, {"q": (2, 4, 75, 32), "k": (2, 2, 75, 32), "v": (2, 2, 75, 32)}),
    "scan": partial(
        _both_ways, _scan, {"x": (2, 41, 35), "delta": (2, 41, 35), "a": (35, 4), "b": (2, 41, 4), "c": (2, 41, 4)}
    ),
    "scatter": partial(_both_ways, _scatter, {"table": (53, 20), "rows": (701, 20)}),
    "sort": partial(_both_ways, _sort, {"x": (3, 301)}),
    "loop": partial(_both_ways, _loop, {"xs": (37, 3, 16), "weight": (16, 16)}),
    "functions": _functions,
    "operators": _operators,
    "guard": _guard,
    "training": _training,
    "determinism": _determinism,
}
