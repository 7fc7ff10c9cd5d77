"""`predict`: a model's results for a whole data set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import ShapeError, UsageError
from ...ir.types import Shape, as_numeric
from ...program.program import Program, settings_of
from ...tracing.calls import Arguments, blank, declared_inputs, function_arguments, map_structure, record, signature_of
from ...tracing.graph import Graph
from ...tracing.traces import Recorded
from ..objective import Model, Objective
from ..sources.batches import Batch
from .sources import batch_size_for, one_pass

_TARGETS = "labels", "label", "targets", "target"
Axes = dict[str, int | None]  # of each result, the one along which its examples lie


class _Forward(Program):
    """What the model assigns to buffers is dropped, as in a validation."""

    def _record(self, arguments: Arguments) -> Recorded:
        recorded = super()._record(arguments)
        return recorded._replace(computation=replace(recorded.computation, updates=()))


def _lists_inputs(model: Model) -> bool:
    return isinstance(model, Graph) or hasattr(model, "_input_names")


def has_spare_array(model: Model, batch: Batch) -> bool:
    """Whether the batch has inputs, and one more array for which the model has no place."""
    if (count := len(batch.args) + len(batch.kwargs)) < 2:
        return False
    if _lists_inputs(model):
        return count > len(model._inputs if isinstance(model, Graph) else declared_inputs(model))
    try:
        signature_of(model).bind_partial(*batch.args, **batch.kwargs)
    except TypeError:
        return True
    return False


def _ends_with_target(model: Model, batch: Batch) -> bool:
    if (spare := has_spare_array(model, batch)) or _lists_inputs(model) or len(batch.args) + len(batch.kwargs) < 2:
        return spare
    bound = (signature := signature_of(model)).bind_partial(*batch.args, **batch.kwargs)
    needed = {name for name, x in signature.parameters.items() if x.default is x.empty}
    if batch.kwargs:
        return any(key in batch.kwargs and key not in needed for key in _TARGETS)
    if (place := signature.parameters[list(bound.arguments)[-1]]).name in needed:
        return False
    if place.name in _TARGETS:
        return True
    if place.name.endswith("mask") and np.isin(as_numeric(batch.args[-1], place.name), (0, 1)).all():
        return False
    raise UsageError(
        f"predict cannot tell whether the last array of a batch is a target or the model's argument {place.name!r}; "
        "pass has_target=True or False"
    )


def _without_target(batch: Batch) -> Batch:
    """A collator may put the labels anywhere."""
    if not batch.kwargs:
        return Batch(batch.args[:-1], {})
    target = next((key for key in _TARGETS if key in batch.kwargs), list(batch.kwargs)[-1])
    return Batch((), {key: x for key, x in batch.kwargs.items() if key != target})


def _filled(batch: Batch, size: int) -> Batch:
    return batch._with([x[np.arange(size) % len(x)] for x in batch.arrays()])


def _doubled_shapes(model: Model, batch: Batch) -> dict[str, Shape]:
    """Of the results for twice the examples. There are none if the model takes only one size."""
    if isinstance(model, Graph):
        return {}
    arguments, examples, found = function_arguments(*batch, model), batch.examples, dict[str, Shape]()
    shapes = [(2 * examples, *x.shape[1:]) if x.shape[:1] == (examples,) else x.shape for x in arguments.arrays]
    with suppress(Exception):
        doubled = blank(list(zip(shapes, arguments.dtypes)), arguments.keywords, arguments.form)
        graph, structure = record(model, doubled, False)
        map_structure(lambda name, path: found.setdefault(path, graph._outputs[name].shape), structure)
        graph._discard()
    return found


def _batch_axis(path: str, shape: Shape, doubled: Shape | None, examples: int) -> int | None:
    if doubled is None:
        return next((i for i, n in enumerate(shape) if n == examples or (not i and n % examples == 0)), None)
    axes = [i for i, (n, m) in enumerate(zip(shape, doubled)) if n != m]
    if len(shape) != len(doubled) or len(axes) > 1 or any(doubled[i] != 2 * shape[i] for i in axes):
        raise ShapeError(
            f"predict cannot join the batches of the result {path!r}: it has shape {shape} for {examples} examples, "
            f"and {doubled} for {2 * examples}. Return a row for each example, or call mn.compile(model) on each batch"
        )
    return axes[0] if axes else None


def _batch_axes(model: Model, batch: Batch, results: Mapping[str, np.ndarray]) -> Axes:
    doubled = _doubled_shapes(model, batch)
    axes = {path: _batch_axis(path, x.shape, doubled.get(path), batch.examples) for path, x in results.items()}
    if all(axis is None for axis in axes.values()):
        shapes = ", ".join(f"{path!r} is {x.shape}" for path, x in results.items())
        raise UsageError(
            f"predict needs a result with a row for each of a batch's {batch.examples} examples, but {shapes}; "
            "mn.evaluate gives a loss"
        )
    return axes


def _joined(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Shorter sequences get zeros at their ends."""
    rows = [np.moveaxis(x, axis, 0) for x in parts]
    shape = sum(map(len, rows)), *map(max, zip(*(x.shape[1:] for x in rows)))
    whole, start = np.zeros(shape, np.result_type(*{x.dtype for x in rows})), 0
    for x in rows:
        whole[start : (start := start + len(x)), *map(slice, x.shape[1:])] = x
    return np.moveaxis(whole, 0, axis)


def _by_path(result: Any) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    map_structure(lambda x, path: found.setdefault(path, x), result)
    return found


def predict(
    model: Model, data: Any, batch_size: int | None = None, *, has_target: bool | None = None, **compile_arguments: Any
) -> Any:
    """Runs the model on all of `data` in batches, and returns its results in order, as NumPy arrays.

    If the model returns a tuple or dict, so does `predict`. An entry that has no row for each example, such as a loss,
    is `None`. If the batches have several lengths, shorter results get zeros at their ends. Padded sequences also have
    results for their padding, so cut each row at its own length. The model is in evaluation mode, and nothing in it
    changes.

    Args:
        model, batch_size: As for `mn.fit`.
        data: One array, or anything that `mn.fit` takes. Targets in it are left out: an entry `labels`, or a last array
            that the model has no argument for. A `DataLoader` keeps its own order, so do not let it shuffle.
        has_target: Whether the last array is a target. An error asks for this if it might also be an optional argument
            of the model.
        compile_arguments: Arguments of `mn.compile`, such as `device` and `precision`.
    """
    objective, settings = Objective(model, None), settings_of(predict, compile_arguments)
    model, size = objective.model, batch_size_for("predict", model, batch_size, [data])
    program, batches = _Forward(model, False, settings), one_pass(objective, data, size)
    has_target = getattr(data, "_has_target", None) if has_target is None else has_target
    parts: dict[str, list[np.ndarray]] = {}
    axes: Axes = {}
    for _, batch in batches.in_order():
        has_target = _ends_with_target(model, batch) if has_target is None else has_target
        batch, examples = _without_target(batch) if has_target else batch, batch.examples
        batch = _filled(batch, size) if isinstance(model, Graph) and batches.examples else batch
        results = _by_path(result := program(*batch.args, **batch.kwargs))
        axes = axes or _batch_axes(model, batch, results)
        for path, axis in axes.items():
            if axis is not None:
                if path not in results or (parts.get(path) and parts[path][0].ndim != results[path].ndim):
                    raise ShapeError(f"predict: the result {path!r} has other axes for a batch of {examples} examples")
                kept = results[path].shape[axis] * examples // batch.examples
                parts.setdefault(path, []).append(results[path][(slice(None),) * axis + (slice(kept),)])
    if not parts:
        raise UsageError("data has no batches")
    joined = {path: _joined(parts.pop(path), axis) for path, axis in axes.items() if axis is not None}
    return map_structure(lambda _, path: joined.get(path), result)
