"""NNEF models as trainable modules.

`files` reads the graph and the tensors, `steps` makes a network of them, and `operations` and `windows` say what each
operation is in terms of the `operators`.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from ...errors import UsageError
from ...formats.files import as_path
from ...nn import Module
from ...resources import extra


def load_nnef(
    path: str | os.PathLike[str], *, trained: Iterable[str] | str = (), fixed: Iterable[str] | str = ()
) -> Module:
    """Reads an NNEF model as an `nn.Module`, as `mn.load_onnx` does for ONNX. It needs the extra `nnef`.

    Float variables become parameters under their labels. Single numbers and the statistics of batch norms become
    buffers. The first axis of each input may have any length, so a model that was saved for one example trains on
    batches. [NNEF](support.md#nnef) lists the limits.

    Args:
        path: The model's folder, its `graph.nnef`, or a tar archive.
        trained, fixed: Labels of variables that are to be trained, or not to be, whatever the default is.
    """
    extra("nnef", "nnef")
    from ..model import NetworkModel
    from .files import opened
    from .steps import network_of

    file = as_path(path, "file or a folder")
    try:
        with opened(file) as graph_file:
            return NetworkModel(*network_of(graph_file, trained, fixed))
    except UsageError as error:
        raise UsageError(f"cannot load {os.fspath(path)!r}: {error}") from None
