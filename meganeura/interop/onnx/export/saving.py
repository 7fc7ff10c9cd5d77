"""Makes a model of a draft, and puts it on the disk whole or not at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from ....errors import UsageError
from ....formats.files import sync
from ....staging import move, staging
from ....version import __version__
from ..own import PRODUCER, note_for
from .batch import Line
from .draft import Draft, type_number

OPSET = 18
_MOST_BYTES = onnx.checker.MAXIMUM_PROTOBUF - 2**24  # of one message, less some room for the weights' headers
_SMALL, _PAGE = 1024, 2**16  # run times map the weights into memory from the start of a page


def _constants(g: Draft, lines: Mapping[str, Line], axes: Mapping[str, int]) -> list[onnx.NodeProto]:
    """The nodes that give them. They are no initializers, so that a reader does not take them for weights."""

    def constant(name: str) -> onnx.NodeProto:
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(g.constants[name]))

    body, g.nodes = g.nodes, []
    if following := [name for name in g.constants if name in lines]:
        leader, axis = next(iter(axes.items()))
        batch = g("Gather", g("Shape", leader), g.constant(axis))
    for name in following:
        (slope, offset), dtype = lines[name], g.constants.pop(name).dtype
        scaled = g("Mul", batch if dtype == "int64" else g.cast(batch, dtype), g.constant(slope, dtype))
        g.nodes.append(helper.make_node("Add", [scaled, g.constant(offset, dtype)], [name], name))
    nodes, g.nodes = [*map(constant, g.constants), *g.nodes], body
    return nodes


def _sizes(line: Line) -> Sequence[int | str]:
    return [
        f"{a}*batch{b:+}".removeprefix("1*").removesuffix("+0") if a else b
        for a, b in zip(line.slope.tolist(), line.offset.tolist())
    ]


def _model(g: Draft, lines: Mapping[str, Line], axes: Mapping[str, int]) -> onnx.ModelProto:
    """Without its weights."""
    inputs = [
        helper.make_tensor_value_info(
            name, type_number(dtype), ["batch" if i == axes.get(name) else n for i, n in enumerate(node.shape)]
        )
        for (name, dtype), node in zip(g.types.items(), g.traced.inputs)
    ]
    outputs = [
        helper.make_tensor_value_info(name, type_number(x.dtype), _sizes(lines[name]) if lines else x.shape)
        for name, x in g.outputs.items()
    ]
    graph = helper.make_graph([*_constants(g, lines, axes), *g.nodes], "forward", inputs, outputs)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model_gen_version(
        graph, opset_imports=opsets, producer_name=PRODUCER, producer_version=__version__
    )


def _write(model: onnx.ModelProto, g: Draft, path: Path) -> list[Path]:
    """The files, with the model last. Weights that would not fit in it go beside it, one at a time."""
    sizes = {variable: node.nbytes for node in g.names if (variable := node.variable) in g.weights}
    data = path.with_name(f"{path.name}.data")
    apart = model.ByteSize() + sum(sizes.values()) > _MOST_BYTES
    with data.open("wb") as file:
        for variable, name in g.weights.items():
            tensor = model.graph.initializer.add(
                name=name, dims=variable.shape, data_type=type_number(variable.dtype), doc_string=note_for(variable)
            )
            value = variable.read().astype(variable.dtype.numpy.newbyteorder("<"), order="C", copy=False)
            if apart and value.nbytes > _SMALL:
                offset = file.seek(-(-file.tell() // _PAGE) * _PAGE)
                tensor.data_location = tensor.EXTERNAL
                for key, entry in ("location", data.name), ("offset", offset), ("length", file.write(value.data)):
                    tensor.external_data.add(key=key, value=str(entry))
            else:
                tensor.raw_data = value.tobytes()
    path.write_bytes(model.SerializeToString())
    return [data, path] if apart else [path]


def save(g: Draft, lines: Mapping[str, Line], axes: Mapping[str, int], path: Path) -> None:
    if sum(x.nbytes for x in g.constants.values()) > _MOST_BYTES:
        raise UsageError("its constant arrays take more than the 2 GiB that a graph may hold; make them nn.Buffers")
    model = _model(g, lines, axes)
    try:
        if path.is_dir():
            raise OSError(0, "it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging(path.parent, ".saving-") as drafts:
            files = _write(model, g, drafts / path.name)
            for file in files:
                sync(file)
            for file in files:
                move(file, path.with_name(file.name))
    except OSError as error:
        raise UsageError(error.strerror) from None
