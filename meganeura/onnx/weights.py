"""Which stored tensors are trained. ONNX does not say, so it is read from the exporter's notes, or from their use."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx

from ..ops.state import Buffer, Parameter, State
from ..program.tracing import unused
from .network import Network, Step
from .operators import OPSETS, find

_NORMS = ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")
_ROLES = {
    "weight": {"MatMul": (0, 1), "Gemm": (0, 1), "Conv": (1,), "ConvTranspose": (1,), "Gather": (0,)},
    "gain": {"Gemm": (2,), "Conv": (2,), "ConvTranspose": (2,), "PRelu": (1,), **dict.fromkeys(_NORMS, (1, 2))},
    "setting": {
        **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"], (0, 1)),
        **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "OneHot"], (2,)),
        "BatchNormalization": (3, 4),
        "Clip": (1, 2),
        "Pow": (1,),
        "RotaryEmbedding": (1, 2),
    },
}
_VIEWS = {"Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_MASKED = -1e4  # what the mildest of additive masks holds


def _unmerge(network: Network, model: onnx.ModelProto) -> None:
    """PyTorch's older exporter stores parameters with equal values once, and names the others with an Identity."""
    steps = []
    for step in network.steps:
        merged = model.producer_name == "pytorch" and step.op == "Identity" and step.inputs[0] in network.initializers
        if merged and not step.outputs[0].startswith(("onnx::", "/")) and step.outputs[0] not in network.outputs:
            network.initializers[step.outputs[0]] = network.initializers[step.inputs[0]]
        else:
            steps.append(step)
    network.steps = steps


def _retie(network: Network) -> None:
    """Exporters store a head that is tied to an embedding as a transposed copy of it."""
    stored, transpose = network.initializers, find("Transpose", OPSETS[-1])
    assert transpose is not None
    tables = [x.inputs[0] for x in network.steps if x.op == "Gather" and x.inputs[0] in stored]
    for head in [x.inputs[1] for x in network.steps if x.op == "MatMul"]:
        for table in tables:
            if head in stored and table in stored and head != table:
                a, b = stored[head], stored[table].T
                if a.ndim == 2 and np.array_equal(a[:1], b[:1]) and np.array_equal(a, b) and np.unique(a[:8]).size > 2:
                    network.steps.insert(0, Step(transpose, head, (table,), (head,), {}))
                    del stored[head]


def _statistics(network: Network) -> dict[str, State]:
    """Gives each batch norm buffers. An exporter may have merged a new mean or variance with a bias or a gain."""
    norms = [step for step in network.steps if step.op == "BatchNormalization"]
    others = {x for step in network.steps for x in step.inputs[: 3 if step.op == "BatchNormalization" else None]}
    taken = {*network.inputs, *network.initializers, *network.constants, *(x for s in network.steps for x in s.outputs)}
    owners: dict[tuple[str, ...], str] = {}
    buffers: dict[str, State] = {}
    renamed = {}
    for step in norms:
        inputs = list(step.inputs)
        for i in (3, 4):
            if (name := inputs[i]) in network.initializers:
                owner = (name, step.inputs[1])  # a layer that is applied twice has one gain
                if owner not in owners:
                    owners[owner] = unused(name, taken) if name in others or name in buffers else name
                    buffers[owners[owner]] = Buffer(network.initializers[name])
                    taken.add(owners[owner])
                inputs[i] = owners[owner]
        renamed[step.outputs] = step._replace(inputs=tuple(inputs))
    network.steps = [renamed.get(step.outputs, step) for step in network.steps]
    return buffers


def _noted(model: onnx.ModelProto) -> dict[str, bool]:
    """Whether tensors come from parameters, as far as PyTorch's newer exporter has noted it."""
    notes = {x.key: str(x.value) for x in model.graph.metadata_props}
    signature = notes.get("pkg.torch.export.ExportedProgram.graph_signature", "")
    kinds = re.findall(r": (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", signature)
    trained = {name: kind == "PARAMETER" for kind, name in kinds}
    folded = {
        value.name: any(trained.get(source) for source in re.findall(r"'([^']*)'", str(note.value)))
        for value in [*model.graph.value_info, *model.graph.initializer]
        for note in value.metadata_props
        if trained and note.key == "pkg.onnxscript.optimizer.folded_from"
    }
    return {**folded, **trained}


def _fixed(network: Network) -> set[str]:
    """The values that must be known when the model is traced."""
    fixed: set[str] = set()
    for step in reversed(network.steps):
        wholly = not fixed.isdisjoint(step.outputs)
        fixed.update(name for i, name in step.reads() if wholly or step.operator.input(i).kind == "Fixed")
    return fixed


def _roles(network: Network) -> dict[str, set[str]]:
    """What each value is used as, directly or through views."""
    roles: dict[str, set[str]] = defaultdict(set, {name: {"other"} for name in network.outputs.values()})
    products = {step.outputs[0] for step in network.steps if step.op in _PRODUCTS}
    for step in reversed(network.steps):
        for i, name in step.reads():
            if step.op == "Cast" and step.attributes["to"] not in ("float", "double"):
                roles[name].add("setting")
            elif step.op in _VIEWS:
                roles[name] |= roles[step.outputs[0]]
            elif step.op == "Add" and step.inputs[1 - i] in products:
                roles[name].add("added")
            else:
                roles[name].add(next((role for role, ops in _ROLES.items() if i in ops.get(step.op, ())), "other"))
    return roles


def _frequencies(network: Network) -> set[str]:
    """Vectors whose sine or cosine is taken after they have met nothing but integers: those of rotary positions."""
    vectors = {name: x for name, x in network.initializers.items() if x.dtype.kind == "f" and x.size > 1}
    # The one float tensor that a value comes from, or "" for an input or several.
    source = {name: name if max(x.shape) == x.size else "" for name, x in vectors.items()}
    source.update({name: "" for name, declared in network.inputs.items() if declared.dtype.startswith("float")})
    for step in network.steps:
        if found := {source[name] for _, name in step.reads() if name in source}:
            source.update(dict.fromkeys(step.outputs, found.pop() if len(found) == 1 else ""))
    return {source.get(step.inputs[0], "") for step in network.steps if step.op in ("Sin", "Cos")}


def _looks_trained(value: np.ndarray, roles: set[str]) -> bool:
    if value.size == 1:
        return value.ndim > 0 and bool(roles & {"weight", "gain", "added"}) and value.item() > _MASKED
    if roles & {"weight", "gain"}:
        return True
    low, high = value.min(), value.max()
    is_mask = low <= _MASKED or ((low, high) == (0, 1) and ((value == 0) | (value == 1)).all())
    return bool(roles - {"setting"}) and not is_mask


def separate(network: Network, model: onnx.ModelProto) -> tuple[Network, dict[str, State]]:
    """The network with each initializer made a constant, or else a parameter or a buffer; and those by name."""
    _unmerge(network, model)
    _retie(network)
    state = _statistics(network)
    noted, fixed, roles, frequencies = _noted(model), _fixed(network), _roles(network), _frequencies(network)
    constants = dict(network.constants)
    for name, value in network.initializers.items():
        if name in state:
            continue
        possible = value.dtype.kind == "f" and value.size and name not in fixed and roles[name]
        if possible and noted.get(name, name not in frequencies and _looks_trained(value, roles[name])):
            is_matrix = value.size > max(value.shape, default=1) and "gain" not in roles[name]
            state[name] = Parameter(value, decay=is_matrix or "weight" in roles[name])
        else:
            constants[name] = value
    return replace(network, initializers={}, constants=constants), state
