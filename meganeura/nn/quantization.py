"""Holding the weights of linear layers in blocks of a few bits."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..errors import UsageError
from ..ir import Variable
from ..ir.blocks import FORMATS, BlockFormat, Quantized
from ..ir.types import not_finite
from ..process import undivided
from .lora import M, linear_layers, targeted
from .module import Module
from .whole import tied_parameters

ENCODED = {name: format for name, format in FORMATS.items() if format.encode}


def format_named(what: str, name: object) -> BlockFormat:
    if not isinstance(name, str) or name not in ENCODED:
        raise UsageError(f"{what} must be {' or '.join(map(repr, ENCODED))}, not {name!r}")
    return ENCODED[name]


def quantizable(model: Module) -> dict[str, Variable]:
    """The weights of all linear layers but heads and tied ones, which lose the most by it."""
    tied, modules = tied_parameters(model), model._named_modules().values()
    heads = {id(getattr(x, name, None)) for x in modules for name in x._unadapted if not x._quantized_whole}
    layers = linear_layers(model).items()
    return {
        f"{name}.weight": x.weight._variable for name, x in layers if id(x) not in heads and id(x.weight) not in tied
    }


def in_blocks(name: str, value: np.ndarray, format: BlockFormat) -> Quantized:
    if not np.isfinite([value.min(), value.max()]).all():
        raise UsageError(f"{name} cannot be quantized, because it has {not_finite(value)}")
    return format.quantized(value)


def quantize(model: M, format: str, targets: str | Iterable[str] | None = None) -> M:
    """Rounds the weights of the `model`'s linear layers to 8 or 4 bits, and freezes them. Returns the model.

    You can then generate with it, or train adapters on it with `nn.add_lora`, which is known as QLoRA. A quantized
    weight becomes float32 again if you unfreeze and train it.

    Args:
        format: "int8" or "nf4". [Quantized weights](support.md#quantized-weights) describes them.
        targets: The layers to quantize, named as for `nn.add_lora`. By default it takes all but a pretrained
            transformer's head and those with a tied weight.
    """
    blocks, layers = format_named("quantize: the format", format), linear_layers(model)
    if targets is None:
        weights = quantizable(model)
    else:
        weights = {f"{name}.weight": layers[name].weight._variable for name in targeted("quantize", layers, targets)}
    if not weights:
        raise UsageError("quantize: there is no linear layer to quantize")
    new = {x: in_blocks(repr(name), x.read(), blocks) for name, x in weights.items() if x.stored is not blocks}
    with undivided:
        for variable, value in new.items():
            variable.write(value)
        for variable in weights.values():
            variable.frozen = True
    return model
