"""The symbolic array that users compute with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from ..errors import DTypeError, NoValueError, UsageError
from ..ir import DType, Node, Shape
from ..ir.node import user_line
from .habits import TensorHabits, numpy_keywords
from .identity import may_be_identity


class Tensor(TensorHabits):
    """A value in a graph. It has a shape and a type, but no numbers until a program runs."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    @may_be_identity
    def T(self) -> Tensor:
        """The axes reversed, as in NumPy."""
        return layout.transpose(self)

    @may_be_identity
    def reshape(self, *shape: Any) -> Tensor:
        return layout.reshape(self, shape[0] if len(shape) == 1 else shape)

    @may_be_identity
    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """The axes from `start_dim` to `end_dim` as one; by default all of them."""
        return layout.flatten("flatten", self, start_dim, end_dim)

    @may_be_identity
    @numpy_keywords
    def squeeze(self, axis: reductions.Axes = None) -> Tensor:
        return layout.squeeze(self, axis)

    @may_be_identity
    def transpose(self, *axes: Any) -> Tensor:
        """The axes in that order, as in NumPy."""
        if self.ndim == 2 and axes in ((0, 1), (-2, -1)):  # PyTorch would exchange them, and NumPy do nothing
            raise UsageError(f"transpose{axes} leaves a matrix as it is; write .T or .swapaxes (at {user_line()})")
        return layout.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    @may_be_identity
    def swapaxes(self, first: int, second: int) -> Tensor:
        return layout.swapaxes(self, first, second)

    @may_be_identity
    def astype(self, dtype: Any) -> Tensor:
        return elementwise.astype(self, dtype)

    @may_be_identity
    @numpy_keywords
    def sum(self, axis: reductions.Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.sum(self, axis, keepdims)

    @numpy_keywords
    def mean(self, axis: reductions.Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.mean(self, axis, keepdims)

    @may_be_identity
    @numpy_keywords
    def max(self, axis: reductions.Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.max(self, axis, keepdims)

    @may_be_identity
    @numpy_keywords
    def min(self, axis: reductions.Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.min(self, axis, keepdims)

    @numpy_keywords
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return reductions.argmax(self, axis, keepdims)

    @may_be_identity
    def __getitem__(self, key: Any) -> Tensor:
        return indexing.subscript(self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError(f"a scalar tensor has no length (at {user_line()})")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, shape={self.shape})"

    def __add__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("add", self, other)

    def __radd__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("add", other, self)

    def __sub__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("sub", self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("sub", other, self)

    def __mul__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("mul", self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("mul", other, self)

    def __truediv__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("div", self, other, least="float32")

    def __rtruediv__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("div", other, self, least="float32")

    def __floordiv__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("floordiv", self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("floordiv", other, self)

    def __mod__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("mod", self, other)

    def __rmod__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("mod", other, self)

    def __pow__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("pow", self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("pow", other, self)

    def __matmul__(self, other: Any) -> Tensor:
        return linalg.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return linalg.matmul(other, self)

    def __neg__(self) -> Tensor:
        return elementwise.arithmetic("neg", self)

    @may_be_identity
    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return elementwise.abs(self)

    def __lt__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("lt", self, other)

    def __le__(self, other: Any) -> Tensor:
        return elementwise.arithmetic("le", self, other)

    def __gt__(self, other: Any) -> Tensor:
        return elementwise.compare("gt", self, other)

    def __ge__(self, other: Any) -> Tensor:
        return elementwise.compare("ge", self, other)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return elementwise.arithmetic("eq", self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return elementwise.compare("ne", self, other)

    __hash__ = object.__hash__

    def __and__(self, other: Any) -> Tensor:
        return elementwise.bitwise("and", self, other)

    def __or__(self, other: Any) -> Tensor:
        return elementwise.bitwise("or", self, other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Tensor:
        return elementwise.bitwise("not", self)

    def __bool__(self) -> NoReturn:
        raise NoValueError(
            f"a tensor has no value while the graph is built, so `if`, `while`, `and`, `or` and `not` cannot test it "
            f"(at {user_line()}). Choose with mn.where(condition, a, b), and combine conditions with &, | and ~"
        )

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise NoValueError(
            f"a tensor has no value while the graph is built, so it cannot become a number or an array "
            f"(at {user_line()}). Use the mn functions on it (mn.stack for a list of tensors, "
            "mn.take(array, tensor, axis=0) for array[tensor]), and get numbers by running it: mn.compile(model)(x)"
        )

    def __float__(self) -> float:
        return float(self.__array__())

    def __int__(self) -> int:
        return int(self.__array__())

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise DTypeError(f"tensors cannot be changed (at {user_line()}); mn.put and mn.where give a new one")


from . import elementwise, indexing, layout, linalg, reductions  # noqa: E402  (they need Tensor)
