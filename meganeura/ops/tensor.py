"""The symbolic array that users compute with."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from ..errors import DTypeError, NoValueError
from ..ir import DType, Node, Shape
from ..ir.node import user_line
from .advice import TensorAdvice

Method = Callable[..., "Tensor"]


class Tensor(TensorAdvice):
    """A value in a model. It has a shape and a type, but no numbers until a program runs.

    To get numbers, run the code with `mn.compile`. Python cannot test a tensor with `if`, so choose with `mn.where`. A
    tensor never changes: in place of `x[i] = v`, use `mn.put`.

    Tensors have the operators `+ - * / // % ** @`, the comparisons, and `& | ~`. They can be indexed by integers,
    slices, `None`, `...` and integer tensors. There is no `x[mask]`, because no shape may depend on values.

    Methods:
        sum, mean, max, min, argmax, squeeze, astype: The same as the functions of these names.

    Attributes:
        shape, ndim, size: As in NumPy.
        dtype: The [type](numerics.md#types) of its elements, which equals "float32", "int32" or "bool".
        T: The tensor with its axes reversed.
    """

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

    # `methods.py` fills these in with the array functions, which need this class first.
    T: Tensor
    reshape: Method
    flatten: Method
    squeeze: Method
    transpose: Method
    swapaxes: Method
    astype: Method
    sum: Method
    mean: Method
    max: Method
    min: Method
    argmax: Method
    if TYPE_CHECKING:

        def __getitem__(self, other: Any) -> Tensor: ...
        def __neg__(self) -> Tensor: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = __getitem__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = __getitem__
        __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __rand__ = __ror__ = __getitem__
        __eq__ = __ne__ = __getitem__  # type: ignore[assignment]
        __pos__ = __abs__ = __invert__ = __neg__

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError(f"a scalar tensor has no length (at {user_line()})")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, shape={self.shape})"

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
