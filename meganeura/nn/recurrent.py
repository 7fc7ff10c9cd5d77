"""Recurrent layers, with PyTorch's arguments, results and weight names."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from ..ir import Shape
from ..ops import Tensor, layout, random
from ..ops.arguments import argument_error, integer, shape_error
from ..ops.core import Operand, floats, full
from ..ops.marks import Bounds, checked
from ..ops.state import Parameter
from ..tracing.recurrent import Cell, Weights, gru_cell, lstm_cell, recur
from . import init
from .module import Module


class _Recurrent(Module):
    _gates: ClassVar[int]
    _cell: ClassVar[Callable[..., tuple[Tensor, ...]]]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        name = type(self).__name__
        self.input_size, self.hidden_size = (
            integer(name, "input_size", input_size, 1),
            integer(name, "hidden_size", hidden_size, 1),
        )
        self.num_layers, self.proj_size = (
            integer(name, "num_layers", num_layers, 1),
            integer(name, "proj_size", proj_size, 0),
        )
        self.bias, self.batch_first, self.dropout, self.bidirectional = bias, batch_first, dropout, bool(bidirectional)
        if not 0 <= dropout <= 1:
            raise argument_error(name, f"dropout must be from 0 to 1, not {dropout}")
        if proj_size >= hidden_size:
            raise argument_error(name, f"proj_size must be less than hidden_size, not {proj_size}")
        rows, width, bound = self._gates * hidden_size, proj_size or hidden_size, hidden_size**-0.5
        for layer in range(num_layers):
            shapes: dict[str, Shape] = {
                "weight_ih": (rows, width * len(self._suffixes(layer)) if layer else input_size),
                "weight_hh": (rows, width),
            }
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            shapes |= {"weight_hr": (width, hidden_size)} if proj_size else {}
            for suffix in self._suffixes(layer):
                for key, shape in shapes.items():
                    setattr(
                        self, key + suffix, Parameter(init.generator().uniform(-bound, bound, shape), len(shape) > 1)
                    )

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _run(
        self, x: Operand, given: tuple[Operand, ...] | None, lengths: Operand
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        name, x = type(self).__name__, floats(x)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            axes = "batch, time" if self.batch_first else "time, batch"
            raise shape_error(name, f"needs ({axes}, {self.input_size}) or (time, {self.input_size})", x)
        batched, count = x.ndim == 3, self.num_layers * (1 + self.bidirectional)
        x = x[:, None] if not batched else x.swapaxes(0, 1) if self.batch_first else x
        widths = [self.proj_size or self.hidden_size, self.hidden_size][: 1 + (self._gates == 4)]
        shapes = [(count, *x.shape[1 : 1 + batched], width) for width in widths]
        states = [full(shape, 0) for shape in shapes] if given is None else list(map(floats, given))
        if [state.shape for state in states] != shapes:
            raise shape_error(name, f"the first state must have shape {' and '.join(map(str, shapes))}", *states)
        if lengths is not None and (lengths := checked(lengths, Bounds(name, 0, len(x) + 1))).size != x.shape[1]:
            raise shape_error(name, f"lengths needs one number for each of the {x.shape[1]} sequences", lengths)
        cell: Cell = type(self)._cell
        lasts: list[tuple[Tensor, ...]] = []
        for layer in range(self.num_layers):
            x, ys = random.dropout(x, self.dropout if layer else 0), list[Tensor]()
            for backward, suffix in enumerate(self._suffixes(layer)):
                weights = Weights._make(getattr(self, key + suffix, None) for key in Weights._fields)
                first = tuple(state[len(lasts)].reshape(x.shape[1], -1) for state in states)
                y, last = recur(cell, x, first, weights, bool(backward), lengths)
                ys, lasts = [*ys, y], [*lasts, last]
            x = layout.concat(ys, -1)
        x = x[:, 0] if not batched else x.swapaxes(0, 1) if self.batch_first else x
        return x, tuple(layout.stack(own).reshape(shape) for own, shape in zip(zip(*lasts), shapes))


class LSTM(_Recurrent):
    """A long short-term memory (LSTM) network.

    `proj_size`, if it is not 0, projects each hidden state down to that size.
    """

    _gates, _cell = 4, lstm_cell

    def forward(
        self, x: Operand, hx: tuple[Operand, Operand] | None = None, lengths: Operand = None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns `outputs, (h, c)`: the last layer's hidden state at every step, and every layer's last state.

        Args:
            hx: The first state `(h, c)`. By default it is zeros.
            lengths: The length of each sequence, in place of PyTorch's packed sequences. A sequence's outputs are 0
                from there on, its last state is the one at its end, and the reverse direction starts there.
        """
        if hx is not None and not isinstance(hx, tuple | list):
            raise argument_error("LSTM", "the first state must be a pair (h, c)")
        return self._run(x, hx, lengths)


class GRU(_Recurrent):
    """A network of gated recurrent units (GRU)."""

    _gates, _cell = 3, gru_cell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)

    def forward(self, x: Operand, hx: Operand = None, lengths: Operand = None) -> tuple[Tensor, Tensor]:
        """Returns `outputs, h`. `hx` is the first `h`, and `lengths` is as for `nn.LSTM`."""
        y, (h,) = self._run(x, None if hx is None else (hx,), lengths)
        return y, h
