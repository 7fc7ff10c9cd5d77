"""The result of a step, which stands for a float that the device may not have computed yet."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Mapping
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..ops.advice import OF_STEPS, missing


class Source(Protocol):
    def read(self) -> None:
        """Gives the losses that wait for it their values."""


@numbers.Real.register
class StepLoss(NDArrayOperatorsMixin):
    """The loss of one step. Using it as a number waits for the device."""

    _outputs: Mapping[str, float] = {}  # the model's other scalars

    def __new__(cls, log: Any) -> Any:
        """`statistics` makes its results by calling the type of its data with a number."""
        return super().__new__(cls) if hasattr(log, "read") else float(log)

    def __init__(self, log: Source) -> None:
        self._log: Source | None = log
        self._value = self._norm = 0.0
        self._skipped = False

    def _waited(self) -> StepLoss:
        float(self)
        return self

    def __float__(self) -> float:
        if self._log is not None:
            self._log.read()
        return self._value

    item = __float__

    def __bool__(self) -> bool:
        return bool(float(self))

    def __int__(self) -> int:
        return int(float(self))

    __trunc__ = __int__

    def __hash__(self) -> int:
        return 0 if math.isnan(self) else hash(float(self))

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        """A copy or a pickle is the number, without the device behind it."""
        return float, (float(self),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(float(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        kwargs.pop("out", None)  # `loss += 1` makes a new number, as it does of a float
        result = getattr(ufunc, method)(*(float(x) if isinstance(x, StepLoss) else x for x in inputs), **kwargs)
        return result.item() if isinstance(result, np.generic) else result

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return repr(float(self))

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> object:
            of_floats = not name.startswith("_") and hasattr(float, name)
            return getattr(float(self), name) if of_floats else missing(self, name, OF_STEPS)


@cache
def teach_json() -> None:
    """Lets `json` write a `StepLoss`. It is called when a user first gets one, so importing and `fit` change nothing.

    `json` asks an object nothing, and reads the stored value of a subclass of float, which would have to be known
    already. So its one hook is wrapped, which is called only for what `json` would otherwise refuse.
    """
    others = json.JSONEncoder.default

    @wraps(others)
    def default(self: json.JSONEncoder, o: Any) -> Any:
        return float(o) if isinstance(o, StepLoss) else others(self, o)

    json.JSONEncoder.default = default  # type: ignore[method-assign]
