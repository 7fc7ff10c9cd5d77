"""PyTorch's modules and losses as ours.

`model` holds the weights. For each trace `exporting` has PyTorch record the forward pass, while `watching` notes what a
record cannot show. `running` then replays the record on our tensors: `aten` has the meanings of its ops, and `memory`
those of its changes in place.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...errors import UsageError
from ...resources import extra, imported

if TYPE_CHECKING:
    from .model import TorchModel


def from_torch(module: Any) -> TorchModel:
    """Converts a PyTorch `module` into an `nn.Module`, with a copy of its weights. It needs the extra `torch`.

    `mn.fit`, `mn.Trainer` and `mn.compile` take PyTorch modules as they are. Convert one to add LoRA adapters, or to
    make it a part of a larger model. [PyTorch](support.md#pytorch) says what a module may contain.

    The result has the same weight names, ties and frozen weights. It takes the same arguments, in any shapes. Its
    method `.to_torch()` copies the weights and buffers back into the original, with any adapters merged in, and returns
    the original.
    """
    if not isinstance(module, extra("torch", "torch").nn.Module):
        raise UsageError(f"from_torch takes an instance of torch.nn.Module, not {module!r:.80}")
    return imported(f"{__name__}.model").TorchModel(module)
