"""ONNX files as trainable modules, and back.

`files` reads the model, `steps` turns its nodes into a flat list of supported ops, `weights` decides which stored
tensors are trained, from what `noted` or `unnoted` finds, and `interop.model` traces the list with the
`operators`. `export` writes files.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...errors import UsageError
from ...formats.files import as_path
from ...nn import Module
from ...program.program import Program
from ...resources import extra
from ...tracing.calls import function_arguments
from ...tracing.foreign import as_model
from ...tracing.graph import Graph


def load_onnx(
    path: str | os.PathLike[str], *, trained: Iterable[str] | str = (), fixed: Iterable[str] | str = ()
) -> Module:
    """Reads an ONNX file as an `nn.Module`, which can be compiled and trained. It needs the extra `onnx`.

    The module takes its inputs by position, or by their names in the file. It returns a tensor, or a dict if there are
    several outputs. Symbolic sizes are bound at each call, and must agree between the inputs.

    ONNX does not say which tensors are weights. Where [the file leaves that in
    doubt](support.md#which-onnx-tensors-are-trained), the model runs, but training it is an error that names the
    tensors. Freeze those, or pass their names here.

    Args:
        path: The file.
        trained: Names of tensors that are trained as they are stored, and not tied to another. "*" stands for all that
            are in doubt and not in `fixed`.
        fixed: Names of tensors that are not trained, whatever the file says. Name here what was frozen in PyTorch,
            which no file shows.
    """
    extra("onnx", "onnx")
    from ..model import NetworkModel
    from .files import read_model
    from .steps import flatten
    from .weights import separate

    file = as_path(path, "file")
    try:
        model = read_model(file)
        return NetworkModel(*separate(flatten(model, file), model, trained, fixed))
    except UsageError as error:
        raise UsageError(f"cannot load {os.fspath(path)!r}: {error}") from None


def export_onnx(
    model: Graph | Callable[..., Any],
    path: str | os.PathLike[str],
    /,
    *example_arrays: Any,
    batch_axis: int | Mapping[str, int] | None = 0,
    **named: Any,
) -> None:
    """Writes a model's forward pass as an ONNX file, to deploy it with another run time. It needs the extra `onnx`.

    The model is traced in evaluation mode. [Exported files](support.md#exported-onnx-files) says what the file holds.
    An old file is replaced only when the new one is whole.

    Args:
        model: A module, a function, a compiled program or a PyTorch module. An `mn.Graph` needs no examples, and keeps
            its shapes.
        path: The file to write. Weights beyond 2 GiB go into a second file, with ".data" added to the name, which must
            stay beside it.
        example_arrays, named: The model's arguments. Only their shapes and types matter.
        batch_axis: The one axis that may have any length in the file. A number means that axis of the first input, and
            of all inputs that are as long there. So 1 frees the length of a text. A dict such as
            `{"x": 1, "lengths": 0}` gives the axis of each input. `None` fixes all sizes.
    """
    extra("onnx", "onnx")
    from .export.model import export, export_graph

    file = as_path(path, "file")
    try:
        model = as_model(model._target if isinstance(model, Program) else model)
        if isinstance(model, Graph):
            export_graph(model, file)
        else:
            export(model, file, function_arguments(example_arrays, named, model), batch_axis)
    except UsageError as error:
        raise type(error)(f"cannot export to {os.fspath(path)!r}: {error}") from error
