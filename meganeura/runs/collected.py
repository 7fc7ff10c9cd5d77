"""Metrics that are no formula of sums, such as AUC. They get the predictions of all batches at once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import ShapeError, UsageError
from ..train.ranks import Ranks


def _joined(arrays: Sequence[np.ndarray], axes: int) -> np.ndarray:
    return np.concatenate([array.reshape(-1, *array.shape[axes:]) for array in arrays])


def whole(pairs: Mapping[int, tuple[np.ndarray, np.ndarray]], ranks: Ranks) -> tuple[np.ndarray, np.ndarray]:
    """The predictions and targets of all ranks' batches, in order. Sequences of several lengths are joined."""
    own = {f"{number} {side}": array for number, pair in pairs.items() for side, array in enumerate(pair)}
    found = {key: array for given in ranks.gather(own) for key, array in given.items()}
    sides = [[found[f"{number} {side}"] for number in range(len(found) // 2)] for side in range(2)]
    varying = [i for side in sides for i, sizes in enumerate(zip(*(x.shape for x in side))) if len(set(sizes)) > 1]
    axes = 1 + max(varying, default=0)
    return _joined(sides[0], axes), _joined(sides[1], axes)


class _Unstretched(np.ndarray[Any, Any]):
    """Refuses to broadcast a column against a row, as tensors do."""

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        shapes = {np.shape(x) for x in inputs}
        if (
            method == "__call__"
            and ufunc.signature is None
            and any(x[-1:] > (1,) and (*x, 1) in shapes for x in shapes)
        ):
            raise ShapeError(f"a metric broadcasts {' and '.join(map(str, sorted(shapes)))}; give them one shape")
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        result = getattr(ufunc, method)(
            *(np.asarray(x) if isinstance(x, _Unstretched) else x for x in inputs), **options
        )
        return result.view(_Unstretched) if isinstance(result, np.ndarray) else result


def on_arrays(metric: Callable[..., Any], prediction: np.ndarray, target: np.ndarray) -> float:
    """scikit-learn's take the target first, and call it `y_true`."""
    pair = [prediction.copy(), target.copy()]
    if prediction.shape == (*target.shape, 1) or target.shape == (*prediction.shape, 1):
        pair = [array.view(_Unstretched) for array in pair]
    with suppress(TypeError, ValueError):  # some built-in callables have no signature
        if list(inspect.signature(metric).parameters)[:1] == ["y_true"]:
            pair.reverse()
    result = np.asarray(metric(*pair))
    if result.dtype.kind not in "biuf":
        raise UsageError(f"the metric {getattr(metric, '__name__', metric)} must give a number, not {result!r}")
    return float(result.mean())
