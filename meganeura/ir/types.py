"""Element types, and how arrays from outside become one of them."""

import math
from collections.abc import Callable
from enum import StrEnum
from typing import Any, Self

import numpy as np

from ..errors import DTypeError, Error, UsageError

Shape = tuple[int, ...]
INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def _saturated(x: np.ndarray) -> np.ndarray:
    return np.nan_to_num(x.astype(np.float64)).clip(INT_MIN, INT_MAX)


class DType(StrEnum):
    """All that is known of an element type. Mixed operands take the later one's. Each equals its name in NumPy."""

    # WGSL has no one-byte loads, so a bool is stored as a word. In C it is a vector lane of all ones or all zeros.
    BOOL = "bool", "int32", (0, 1), lambda x: x != 0, {"suffix": "bool", "c": "vi", "c element": "int"}
    INT32 = "int32", "int32", (INT_MIN, INT_MAX), _saturated, {"suffix": "i32", "c": "vi", "c element": "int"}
    FLOAT32 = (
        "float32",
        "float32",
        (-math.inf, math.inf),
        lambda x: x.astype(np.float32),
        {"suffix": "f32", "c": "vf", "c element": "float"},
    )

    def __new__(cls, name: str, *_: Any) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        return member

    def __init__(
        self, name: str, stored: str, limits: tuple[float, float], convert: Callable[..., Any], spelling: dict[str, str]
    ) -> None:
        self.numpy, self.storage = np.dtype(name), np.dtype(stored)  # as it is computed with, and as it lies in memory
        self.is_float, self.nbytes = self.numpy.kind == "f", self.storage.itemsize
        self.limits, self.convert = limits, convert  # `convert` is the reference of a cast to it
        self.spelling, self.suffix = spelling, spelling["suffix"]  # the suffix is WGSL's type too

    @property
    def stored(self) -> "DType":
        return as_dtype(self.storage)

    __repr__ = str.__repr__


BOOL, INT32, FLOAT32 = DType.BOOL, DType.INT32, DType.FLOAT32
DTYPES: dict[str, DType] = {dtype: dtype for dtype in DType}
_BY_KIND = {"f": FLOAT32, "i": INT32, "u": INT32, "b": BOOL}
_RANKS = {dtype: rank for rank, dtype in enumerate(DType)}


def as_dtype(dtype: Any) -> DType:
    """The element type that an array of this NumPy type comes in as."""
    return _BY_KIND[np.dtype(dtype).kind]


def promote(*dtypes: DType) -> DType:
    return max(dtypes, key=_RANKS.__getitem__)


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _unboxed(objects: np.ndarray, what: str) -> np.ndarray:
    """An array of Python's objects, such as pandas makes of mixed or nullable columns, as one of numbers."""
    for i, item in enumerate(objects.flat):
        if not isinstance(item, int | float | np.integer | np.floating | np.bool_):
            place = f" at {list(map(int, np.unravel_index(i, objects.shape)))}" * bool(objects.ndim)
            raise DTypeError(
                f"{what} must hold floats, integers or bools, but holds {item!r:.40} ({type(item).__name__}){place}"
            )
    return np.array(objects.tolist()).reshape(objects.shape)


def as_numeric(value: Any, what: str) -> np.ndarray:
    """`value` as an array of numbers. One that is such an array already is not cast or copied."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UsageError(f"{what} is not a rectangular array: {error}") from None
    except (TypeError, RuntimeError) as error:
        if isinstance(error, Error):
            raise
        raise DTypeError(f"{what} cannot become a NumPy array: {error}") from None
    if array is not value and isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise UsageError(f"{what} is a masked array, whose hidden values would be used; fill them in first")
    if array.dtype.kind not in _BY_KIND:
        if array.dtype == object:
            array = _unboxed(array, what)
        if array.dtype.kind not in _BY_KIND:
            held = "an integer of more than 64 bits" if array.dtype == object else array.dtype
            raise DTypeError(f"{what} must hold floats, integers or bools, but holds {held}")
    return array


def not_finite(array: np.ndarray, first_row: int = 0) -> str | None:
    """Names the first NaN, or else the first infinity, and its row."""
    for name, found in ("NaN", np.isnan), ("infinity", np.isinf):
        if (marks := found(array)).any():
            return f"{name} in row {first_row + marks.argmax() // marks[0].size}" if array.ndim else name
    return None


def extremes(integers: np.ndarray) -> tuple[int, int]:
    """The least and the greatest. Every step asks, and on a small array this is three times as fast as min and max."""
    return integers.item(integers.argmin()), integers.item(integers.argmax())


def as_array(value: Any, what: str, dtype: DType | None = None) -> np.ndarray:
    """`value` as an array of `dtype` (by default its natural one). A cast that would lose values is an error."""
    array = value if type(value) is np.ndarray and value.dtype.kind in _BY_KIND else as_numeric(value, what)
    natural = _BY_KIND[array.dtype.kind]
    dtype = dtype or natural
    if array.dtype == dtype.numpy:
        return array
    if natural.is_float and not dtype.is_float:
        raise DTypeError(f"{what} must be {dtype}, but holds {array.dtype}; floats are never cast to {dtype}")
    least, greatest = extremes(array) if dtype is INT32 and array.size and array.itemsize >= 4 else (0, 0)
    if least < INT_MIN or greatest > INT_MAX:
        raise UsageError(f"{what} holds {least if least < INT_MIN else greatest}, which does not fit in int32")
    if not natural.is_float:
        return array.astype(dtype.numpy)
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype)
    except FloatingPointError:
        largest = np.abs(array[np.isfinite(array)]).max()
        raise UsageError(f"{what} holds a value of size {largest:g}, which does not fit in float32") from None
