"""The two halves of a transformer block."""

from __future__ import annotations

from collections.abc import Callable

from ..ops import Tensor, layout
from ..ops.arguments import argument_error, integer, shape_error
from ..ops.attention import attention, rope
from ..ops.core import Operand, tensor
from ..ops.elementwise import silu
from .layers import Linear
from .module import Module


class Attention(Module):
    """Multi-head self-attention or cross-attention, on (batch, time, width).

    It stands for PyTorch's `MultiheadAttention`. Its `qkv.weight`, `qkv.bias` and `proj` are that layer's
    `in_proj_weight`, `in_proj_bias` and `out_proj`.

    Args:
        width: The size of the last axis, which the heads share out.
        heads: The number of heads.
        kv_heads: Fewer heads for keys and values, which gives grouped-query attention.
        causal, window, dropout: As for `mn.attention`.
        rope_base: Turns rotary positions on, with this base, such as 10000.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int | None = None,
        causal: bool = False,
        window: int | None = None,
        rope_base: float | None = None,
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        width, heads = integer("Attention", "width", width, 1), integer("Attention", "heads", heads)
        kv_heads = heads if kv_heads is None else integer("Attention", "kv_heads", kv_heads)
        if min(heads, kv_heads) < 1 or width % heads or heads % kv_heads:
            raise argument_error("Attention", f"heads={heads} must divide width={width}, and kv_heads={kv_heads} heads")
        self.head_width, self.causal, self.window = width // heads, causal, window
        self.rope_base, self.dropout = rope_base, dropout
        self.qkv = Linear(width, width + 2 * kv_heads * self.head_width, bias)
        self.proj = Linear(width, width, bias)

    def forward(
        self, x: Operand, context: Operand = None, mask: Operand = None, *, _attend: Callable[..., Tensor] = attention
    ) -> Tensor:
        """Returns a tensor in the shape of `x`. Unlike PyTorch's layer, it does not take queries, keys and values.

        Args:
            context: For cross-attention: what the keys and values are made from, of shape (batch, other time, width).
            mask: Bools that broadcast to (batch, heads, queries, keys). True means that the query sees the key.
        """
        if (x := tensor(x)).ndim != 3:
            raise shape_error("Attention", "needs (batch, time, width)", x)
        width = self.proj.in_features
        if context is None:
            q, kv = layout.split(self.qkv(x), [width], -1)
        else:
            other = tensor(context)
            if other.ndim != 3 or other.shape[::2] != x.shape[::2] or mask is context:
                problem = "takes (x, context=None, mask=None), not (q, k, v); a context is (batch, other time, width)"
                raise shape_error("Attention", problem, x, other)
            q, kv = self._project(x, slice(width)), self._project(other, slice(width, None))
        # (batch, heads, time, head width)
        q, k, v = (t.reshape(*t.shape[:2], -1, self.head_width).swapaxes(1, 2) for t in (q, *layout.split(kv, 2, -1)))
        if self.rope_base is not None:
            q, k = rope(q, base=self.rope_base), rope(k, base=self.rope_base)
        y = _attend(q, k, v, causal=self.causal, mask=mask, window=self.window, dropout=self.dropout)
        return self.proj(y.swapaxes(1, 2).reshape(x.shape))

    def _project(self, x: Tensor, rows: slice) -> Tensor:
        y = x @ self.qkv.weight[rows].T
        y = y if self.qkv.bias is None else y + self.qkv.bias[rows]
        return y if self.qkv.lora is None else y + self.qkv.lora(x)[..., rows]


class SwiGLU(Module):
    """Llama's feed-forward block: `down_proj(silu(gate_proj(x)) * up_proj(x))`.

    It maps a last axis of `width` to `hidden` and back.
    """

    def __init__(self, width: int, hidden: int, bias: bool = False) -> None:
        self.gate_proj, self.up_proj = Linear(width, hidden, bias), Linear(width, hidden, bias)
        self.down_proj = Linear(hidden, width, bias)

    def forward(self, x: Operand) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))
