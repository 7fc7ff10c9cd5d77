"""The Mamba-1 block."""

from __future__ import annotations

import numpy as np

from ..ops import Tensor, layout
from ..ops.arguments import integer, shape_error
from ..ops.core import Operand, arange, tensor
from ..ops.elementwise import exp, silu, softplus, where
from ..ops.indexing import pick
from ..ops.scan import ssm_scan
from ..ops.state import Buffer, Parameter
from . import init
from .convolution import Conv1d
from .layers import Linear
from .memory import Memory
from .module import Module


class MambaState(Memory):
    """What a block remembers of a sequence: its convolution's last inputs, and the scan's state."""

    def __init__(self, batch: int, channels: int, d_state: int, d_conv: int) -> None:
        self.conv = Buffer(np.zeros((batch, d_conv - 1, channels))) if d_conv > 1 else None
        self.ssm = Buffer(np.zeros((batch, channels, d_state)))


class Mamba(Module):
    """The Mamba-1 block, a selective state-space model on (batch, time, d_model). It has no norm and no residual.

    Its parameters have the names and initial values of `MambaMixer` in `transformers`.

    Args:
        d_model: The size of the last axis.
        d_state: The number of states for each channel.
        d_conv: The width of the convolution over time.
        expand: The block has this many times `d_model` channels inside.
    """

    _unadapted = ("dt_proj", "out_proj")  # transformers reads their weights directly, and would miss an adapter
    _quantized_whole = True

    def __init__(self, d_model: int, d_state: int = 16, d_conv: int = 4, expand: int = 2) -> None:
        for name, size in {"d_model": d_model, "d_state": d_state, "d_conv": d_conv, "expand": expand}.items():
            integer("Mamba", name, size, 1)
        channels, rank = expand * d_model, -(-d_model // 16)
        self.d_state, self.d_conv = d_state, d_conv
        self.A_log = Parameter(np.log(np.tile(np.arange(1, d_state + 1), (channels, 1))), decay=False)
        self.D = Parameter(np.ones(channels), decay=False)
        self.conv1d = Conv1d(channels, channels, d_conv, groups=channels)
        self.conv1d.bias = Parameter(np.zeros(channels), decay=False)
        self.in_proj = Linear(d_model, 2 * channels, bias=False)
        self.x_proj = Linear(channels, rank + 2 * d_state, bias=False)
        for layer in (self.in_proj, self.x_proj):
            layer.weight = init.normal(layer.weight.shape, 0.1)
        self.dt_proj = Linear(rank, channels)
        # The bias is the inverse softplus of steps spread evenly in the logarithm from 0.001 to 0.1.
        steps = 10 ** init.generator().uniform(-3, -1, channels)
        self.dt_proj.bias = Parameter(np.log(np.expm1(steps)), decay=False)
        self.out_proj = Linear(channels, d_model, bias=False)

    def new_state(self, batch: int = 1) -> MambaState:
        """Returns an empty state for `batch` sequences. It lives on the device, and its `.reset()` empties it again."""
        return MambaState(integer("Mamba", "batch", batch, 1), self.D.size, self.d_state, self.d_conv)

    def scan_input(self, x: Operand) -> Tensor:
        """Returns what the block gives `mn.ssm_scan` as its `x`, which the skip weight `D` multiplies.

        The shape is (batch, time, expand · d_model). It is for local losses, and costs nothing beside a call of the
        block on the same `x` without a state.
        """
        return self._branches(x, None, None)[0]

    def _branches(self, x: Operand, state: MambaState | None, count: Tensor | None) -> tuple[Tensor, Tensor]:
        """The scan's input, and the gate."""
        if (x := tensor(x)).ndim != 3:
            raise shape_error("Mamba", "needs (batch, time, d_model)", x)
        if state is not None and state.ssm.shape != (len(x), *self.A_log.shape):
            raise shape_error("Mamba", f"the state must come from this block's new_state({len(x)})", x, state.ssm)
        x, z = layout.split(self.in_proj(x), 2, -1)
        if state is None or state.conv is None:
            x = layout.pad_axis(x, 1, self.d_conv - 1, 0)
        else:
            x = layout.concat([state.conv._pending(x), x], 1)
            kept = self.d_conv - 1
            state.conv.assign(x[:, -kept:] if count is None else pick(x, count + arange(kept), 1))
        return silu(self.conv1d(x.swapaxes(1, 2)).swapaxes(1, 2)), z

    def forward(self, x: Operand, state: MambaState | None = None, *, _count: Tensor | None = None) -> Tensor:
        """Returns a tensor in the shape of `x`.

        With a `state` from `new_state`, the call continues the sequence of the call before, so a long sequence can be
        trained in chunks. Gradients flow between the calls of one training step, and stop at its start.
        """
        x, z = self._branches(x, state, _count)
        step, b, c = layout.split(self.x_proj(x), [-2 * self.d_state, -self.d_state], -1)
        h0 = None if state is None else state.ssm._pending(x)
        delta = softplus(self.dt_proj(step))
        delta = delta if _count is None else where(arange(x.shape[1])[:, None] < _count, delta, 0.0)
        y, h = ssm_scan(x, delta, -exp(self.A_log), b, c, self.D, h0, return_state=True)
        if state is not None:
            state.ssm.assign(h)
        return self.out_proj(y * silu(z))
