"""Dense layers, embeddings and activations. PyTorch's `inplace` is accepted and ignored: the compiler plans memory."""

from __future__ import annotations

import numpy as np

from ..ops import Tensor, elementwise, layout, random
from ..ops.arguments import argument_error, integer, shape_error
from ..ops.core import Operand, tensor
from ..ops.indexing import pick
from ..ops.marks import Bounds, checked
from ..ops.state import Parameter
from . import init
from .adapter import Adapter
from .module import Module


class Linear(Module):
    """A dense layer from `in_features` to `out_features`: `x @ weight.T + bias`.

    The weight has the shape (out_features, in_features).
    """

    lora: Adapter | None = None

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = init.weight_and_bias((out_features, in_features), out_features if bias else None)

    def forward(self, x: Operand) -> Tensor:
        if (x := tensor(x)).shape[-1:] != (features := self._matrix().shape[0],):
            raise shape_error("Linear", f"the input's last axis must have {features} features", x, self.weight)
        y = x @ self._matrix()
        y = y if self.bias is None else y + self.bias
        return y if self.lora is None else y + self.lora(x)

    def _matrix(self) -> Tensor:
        return self.weight.T


class TransposedLinear(Linear):
    """x @ weight + bias, with weight (in_features, out_features), as GPT-2 stores it."""

    def __init__(self, in_features: int, out_features: int) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = init.normal((in_features, out_features), 0.02)
        self.bias = Parameter(np.zeros(out_features), decay=False)

    def _matrix(self) -> Tensor:
        return self.weight


class Embedding(Module):
    """A table that turns integer ids into vectors. Its weight is (`num_embeddings`, `embedding_dim`).

    The row `padding_idx` starts as zeros, and looking it up gives it no gradient.
    """

    padding_idx: int | None = None

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        if padding_idx is not None:
            if not -num_embeddings <= integer("Embedding", "padding_idx", padding_idx) < num_embeddings:
                raise argument_error("Embedding", f"padding_idx={padding_idx} is none of its {num_embeddings} rows")
            self.padding_idx = int(padding_idx) % num_embeddings
        self.weight = init.normal((num_embeddings, embedding_dim), blank_row=self.padding_idx)

    def forward(self, ids: Operand) -> Tensor:
        ids = checked(ids, Bounds("Embedding", 0, self.weight.shape[0]))
        rows = pick(self.weight, ids, 0)
        if self.padding_idx is None:
            return rows
        return elementwise.where(ids[..., None] == self.padding_idx, elementwise.stop_gradient(rows), rows)


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim` into one. By default it keeps the batch axis."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Operand) -> Tensor:
        return layout.flatten("Flatten", tensor(x), self.start_dim, self.end_dim)


class Identity(Module):
    """Returns its input. It ignores `args` and `kwargs`, so that it can stand in for another layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, x: Operand) -> Operand:
        return x


class Dropout(Module):
    """Applies `mn.dropout` with probability `p`, in training only."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = p

    def forward(self, x: Operand) -> Tensor:
        return random.dropout(x, self.p)


class ReLU(Module):
    """Applies `mn.relu`."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: Operand) -> Tensor:
        return elementwise.relu(x)


class LeakyReLU(Module):
    """Applies `mn.leaky_relu` with that `negative_slope`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Operand) -> Tensor:
        return elementwise.leaky_relu(x, self.negative_slope)


class GELU(Module):
    """Applies `mn.gelu`. `approximate="tanh"` gives GPT-2's approximation."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Operand) -> Tensor:
        return elementwise.gelu(x, self.approximate)


class SiLU(Module):
    """Applies `mn.silu`."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: Operand) -> Tensor:
        return elementwise.silu(x)


class Sigmoid(Module):
    """Applies `mn.sigmoid`."""

    def forward(self, x: Operand) -> Tensor:
        return elementwise.sigmoid(x)


class Tanh(Module):
    """Applies `mn.tanh`."""

    def forward(self, x: Operand) -> Tensor:
        return elementwise.tanh(x)
