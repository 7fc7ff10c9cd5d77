"""Low-rank adapters on linear layers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from ..errors import UsageError
from ..ir import Shape
from ..ops.arguments import integer
from ..ops.state import Parameter, State
from ..process import lock, undivided
from ..tracing.foreign import is_torch_module
from .adapter import Adapter, Base
from .layers import Linear, TransposedLinear
from .module import Module
from .whole import Whole, ending_in, is_within, outermost, paths_above, tied_parameters

M = TypeVar("M", bound=Module)
MOST_RANK = 2**14  # none that is of use exceeds this, and a wrong one must not take all memory


def linear_layers(model: Module) -> dict[str, Linear]:
    """Each once, under its first name."""
    if not isinstance(model, Module):
        advice = "; pass mn.from_torch(model)" * is_torch_module(model)
        raise UsageError(f"LoRA and quantization need an mn.nn.Module, not {type(model).__name__}{advice}")
    first: dict[int, tuple[str, Linear]] = {}
    for name, module in model._named_modules().items():
        if isinstance(module, Linear):
            first.setdefault(id(module), (name, module))
    return dict(first.values())


def adapters(model: Module) -> dict[str, Adapter]:
    return {name: layer.lora for name, layer in linear_layers(model).items() if layer.lora is not None}


def base_states(model: Module) -> dict[str, State]:
    """All but the adapters' own."""
    own = {id(x) for adapter in adapters(model).values() for x in adapter.parameters()}
    return {name: x for name, x in model._named_state().items() if id(x) not in own}


def trained_whole(model: Module) -> list[str]:
    """The paths of the modules that train beside its adapters."""
    return outermost([path for adapter in adapters(model).values() for path in adapter.base.whole])


def attach(model: Module, new: Mapping[str, Adapter], whole: Whole) -> None:
    """Freezes the model but for `whole`, and puts the adapters on the layers of those names in place of any others."""
    earlier = detach(model)
    base = Base([*earlier, *(x for x in model._named_state().values() if not x._variable.frozen)], whole.paths)
    whole.put_into(model.freeze())
    layers = linear_layers(model)
    for name, adapter in new.items():
        layers[name].lora, adapter.base = adapter, base


def detach(model: Module) -> list[State]:
    """Removes all adapters, and gives what they had frozen."""
    frozen = {id(x): x for adapter in adapters(model).values() for x in adapter.base.frozen}
    for layer in linear_layers(model).values():
        vars(layer).pop("lora", None)
    return list(frozen.values())


def _chosen(model: Module, targets: str | Iterable[str] | None) -> dict[str, Linear]:
    layers = linear_layers(model)
    if targets is None:
        tied, modules = tied_parameters(model), model._named_modules().values()
        passed = {id(getattr(module, name, None)) for module in modules for name in module._unadapted}
        return {name: x for name, x in layers.items() if id(x) not in passed and id(x.weight) not in tied}
    return {name: layers[name] for name in targeted("add_lora", layers, targets)}


def targeted(
    caller: str, names: Collection[str], targets: str | Iterable[str], kind: str = "linear layer"
) -> list[str]:
    """The names that end in one of the targets."""
    ends = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    for end in ends:
        if not ending_in(names, [end]):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names)) or "nothing"
            raise UsageError(f"{caller}: the target {end!r} names no {kind}; their names end in {known}")
    return ending_in(names, ends)


def add_lora(
    model: M,
    rank: int,
    alpha: float | None = None,
    targets: str | Iterable[str] | None = None,
    dropout: float = 0.0,
    modules_to_save: str | Iterable[str] | None = None,
) -> M:
    """Freezes the `model`, and adds trainable low-rank adapters (LoRA) to its linear layers. Returns the model.

    An adapted layer adds `x @ A.T @ B.T · alpha / rank` to its result. A and B are its weights `lora.A` and `lora.B`. B
    starts as zeros, so at first the model computes what it did.

    Args:
        rank: The inner size of the adapters, such as 8.
        alpha: Scales the adapters. By default it equals `rank`.
        targets: The layers to adapt, each by its name or the last parts of that, such as "q_proj" or "mlp.c_proj". By
            default it takes all linear layers but a pretrained transformer's head and those with a tied weight. It also
            leaves out Mamba's `dt_proj` and `out_proj`, whose adapters `transformers` would not apply.
        dropout: The probability of dropout on the adapters' input, in training.
        modules_to_save: Modules that are trained whole instead, named in the same way, such as `["lm_head", "norm"]`.
            The classifier of a pretrained text encoder or ViT always is, unless it is a target. As in peft, a tied
            weight in such a module becomes a weight of its own.
    """
    if (rank := integer("add_lora", "rank", rank, 1)) > MOST_RANK:
        raise UsageError(f"add_lora: rank must be at most {MOST_RANK}, not {rank}")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
        raise UsageError(f"add_lora: alpha must be a number above 0, not {alpha!r}")
    if not (isinstance(dropout, numbers.Real) and 0 <= float(dropout) < 1):
        raise UsageError(f"add_lora: dropout must be at least 0 and below 1, not {dropout!r}")
    if adapters(model):
        raise UsageError("add_lora: the model has adapters already; merge_lora them first")
    states, layers = model._named_state(), _chosen(model, targets)
    asked = () if modules_to_save is None else modules_to_save
    paths = targeted("add_lora: modules_to_save", paths_above(states), asked, "module with weights")
    heads = [f"{name}.{path}".lstrip(".") for name, x in model._named_modules().items() for path in x._trained_whole]
    paths += [head for head in heads if targets is None or head not in (*layers, *paths_above(layers))]
    if not (layers := {name: layer for name, layer in layers.items() if not is_within(name, paths)}):
        raise UsageError("add_lora: there is no linear layer to adapt")
    whole = Whole("add_lora", model, states, paths)
    settings = rank, float(alpha or rank), float(dropout)
    attach(model, {name: Adapter(layer._matrix().shape, *settings) for name, layer in layers.items()}, whole)
    return model


def _merged(layer: Linear) -> np.ndarray:
    assert layer.lora is not None
    change = layer.lora.B.numpy() * np.float32(layer.lora.alpha / layer.lora.rank) @ layer.lora.A.numpy()
    return layer.weight.numpy() + (change.T if isinstance(layer, TransposedLinear) else change)


def merge_lora(model: M) -> M:
    """Adds the adapters into the `model`'s weights, and removes them. Returns the model.

    What `nn.add_lora` froze is unfrozen. An adapted head is no longer tied to the embedding.

    Quantized weights become float32 and stay frozen, and the results stay the same. Quantizing them again would round
    away a part of what was learned. So to keep a model small, leave its adapters unmerged. To be rid of the base's
    rounding, load the base without `quantize`, and then load and merge the adapters.
    """
    if not (layers := [layer for layer in linear_layers(model).values() if layer.lora is not None]):
        raise UsageError("merge_lora: the model has no adapters")
    tied = tied_parameters(model)
    with undivided:
        for layer in layers:
            if id(layer.weight) in tied:  # the other holders must not change
                layer.weight = Parameter(_merged(layer))
            else:
                layer.weight._variable.write(_merged(layer))
        for state in detach(model):
            state._variable.frozen = False
    return model


class Unread(NamedTuple):
    """A weight whose floats take no memory until they are read."""

    shape: Shape
    read: Callable[[], np.ndarray]


def unread_weights(model: Module) -> dict[str, Unread]:
    """What the model would hold after `merge_lora`, with a tied weight under its first name only."""
    layers = {name: layer for name, layer in linear_layers(model).items() if layer.lora is not None}
    weights = {f"{name}.weight": Unread(x.weight.shape, partial(_merged, x)) for name, x in layers.items()}
    seen = set()
    for name, state in base_states(model).items():
        if name not in weights and id(state) not in seen:
            weights[name] = Unread(state.shape, state.numpy)
            seen.add(id(state))
    return weights


def merged_weights(model: Module) -> dict[str, np.ndarray]:
    with lock:
        return {name: weight.read() for name, weight in unread_weights(model).items()}
