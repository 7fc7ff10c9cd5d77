"""The passes that a selective scan is made of: what each reads and writes. ops/scan.py puts them together."""

from __future__ import annotations

import math
from typing import NamedTuple

from .types import Shape

CHUNK = 16  # time steps between two stored states
BLOCK = 64  # channels whose gradients of b and c one task or workgroup sums

_INPUTS = "x delta a b c d z"
# A part's operands and results. `g` and `gh` are the gradients of the result and of the last state. `local` is what a
# chunk adds to the state, or to its gradient, and `span` its sum of delta.
_PARTS = {
    "forward": (f"{_INPUTS} h0", "y states"),
    "backward": (f"{_INPUTS} states g gh", "dx ddelta dz db dc da dd dh0"),
    "summary": ("x delta a b", "local span"),
    "carry": ("local span a h0", "states"),
    "output": (f"{_INPUTS} states", "y"),
    "adjoint_summary": ("delta a c z g", "local"),
    "adjoint_carry": ("local span a gh", "states"),
    "gradients": (f"{_INPUTS} states g adjoints", "dx ddelta dz db dc da dd"),
}


class ScanPass(NamedTuple):
    part: str
    batch: int
    time: int
    channels: int
    width: int  # states for each channel
    softplus: bool
    gated: bool

    @property
    def chunks(self) -> int:
        return -(-self.time // CHUNK)

    @property
    def blocks(self) -> int:
        return -(-self.channels // BLOCK)

    @property
    def operands(self) -> list[str]:
        return [name for name in _PARTS[self.part][0].split() if self.gated or name != "z"]

    @property
    def results(self) -> dict[str, tuple[int, Shape]]:
        """Where each starts, as they lie end to end, and its shape."""
        results, start = {}, 0
        for name in _PARTS[self.part][1].split():
            if self.gated or name != "dz":
                results[name] = start, self.shape(name)
                start += math.prod(self.shape(name))
        return results

    def shape(self, name: str) -> Shape:
        batch, time, channels, width = self[1:5]
        shares = batch * self.chunks if self.part == "gradients" else batch  # of a sum that the graph finishes
        return {
            **dict.fromkeys(["x", "delta", "z", "g", "y", "dx", "ddelta", "dz"], (batch, time, channels)),
            **dict.fromkeys(["b", "c"], (batch, time, width)),
            **dict.fromkeys(["db", "dc"], (batch, self.blocks, width, time)),
            **dict.fromkeys(["h0", "gh", "dh0"], (batch, width, channels)),
            **dict.fromkeys(["states", "adjoints"], (batch, self.chunks + 1, width, channels)),
            "local": (batch, self.chunks, width, channels),
            "span": (batch, self.chunks, channels),
            "a": (width, channels),
            "d": (channels,),
            "da": (shares, width, channels),
            "dd": (shares, channels),
        }[name]
