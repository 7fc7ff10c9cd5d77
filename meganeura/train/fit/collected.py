"""Metrics that are no formula of sums, such as AUC. They get the predictions of all batches at once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...errors import ShapeError, UsageError
from ..ranks import Ranks

Pair = tuple[np.ndarray, np.ndarray]  # prediction and target


def gathered(pairs: Mapping[int, Pair], ranks: Ranks) -> list[Pair]:
    """Those of all ranks, by their batches' numbers."""
    own = {f"{number} {side}": array for number, pair in pairs.items() for side, array in enumerate(pair)}
    found = {key: array for given in ranks.gather(own) for key, array in given.items()}
    return [(found[f"{number} 0"], found[f"{number} 1"]) for number in range(len(found) // 2)]


def differing_axes(pairs: Sequence[Pair], axis: int) -> int:
    """How many leading axes must become one before the batches can be joined; 0 if only their sizes differ."""
    sizes = [(side, i, set(x)) for side in range(2) for i, x in enumerate(zip(*(pair[side].shape for pair in pairs)))]
    return max((i + 1 for side, i, found in sizes if len(found) > 1 and i != (axis, 0)[side]), default=0)


def joined(pairs: Sequence[Pair], axis: int, axes: int) -> Pair:
    """Sequences of several lengths become one row of tokens."""
    if not axes:
        return np.concatenate([x for x, _ in pairs], axis), np.concatenate([y for _, y in pairs])
    rows = [(np.moveaxis(x, axis, 0), y) for x, y in pairs]
    return joined([(x.reshape(-1, *x.shape[axes:]), y.reshape(-1, *y.shape[axes:])) for x, y in rows], 0, 0)


def takes_tokens(program: Callable[..., Mapping[str, np.ndarray]], batch: Pair, tokens: Pair) -> bool:
    """Whether a batch's figures stay the same when it is one row of tokens."""
    with suppress(Exception):
        found = program(*tokens)
        return all(np.allclose(x, found[name], 1e-4, 0, equal_nan=True) for name, x in program(*batch).items())
    return False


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
