"""Element types, and how arrays from outside become one of them."""

import math
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any, Self

import numpy as np

from ..errors import DTypeError, Error, UsageError

Shape = tuple[int, ...]
INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def _saturated(x: np.ndarray) -> np.ndarray:
    return np.nan_to_num(x.astype(np.float64)).clip(INT_MIN, INT_MAX)


def _to_bfloat16(x: np.ndarray) -> np.ndarray:
    """The bits of the nearest one; a tie goes to the even one. A finite number stays finite."""
    x = np.asarray(x, np.float32)
    low, high = x.ravel().view("<u2").reshape(-1, 2).T
    if not low.any():  # as for a file's weights, and many times faster
        return high.reshape(x.shape).copy()
    bits = np.where(np.isnan(x), np.float32(np.nan), x).reshape(-1).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(rounded & 0x7FFF == 0x7F80, bits >> 16, rounded).astype(np.uint16).reshape(x.shape)


def _to_float16(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(x, np.float16).view(np.uint16)


def _from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


class DType(StrEnum):
    """All that is known of an element type. Mixed operands take the later one's.

    A narrow float is a way to store float32 values that fit in it. Only `passes/precision.py` gives a node such a type.
    """

    # WGSL has no one-byte loads, so a bool is stored as a word. In C it is a vector lane of all ones or all zeros.
    BOOL = "bool", "bool", "int32", {"suffix": "bool", "c": "vi", "c element": "int", "triton": "int1"}
    INT32 = "int32", "int32", "int32", {"suffix": "i32", "c": "vi", "c element": "int", "triton": "int32"}
    FLOAT16 = (
        "float16",
        "float32",
        "uint16",
        {"suffix": "f16", "c element": "unsigned short", "triton": "float16"},
        _to_float16,
        lambda bits: bits.view(np.float16).astype(np.float32),
    )
    BFLOAT16 = (
        "bfloat16",
        "float32",
        "uint16",
        {"suffix": "bf16", "c element": "unsigned short", "triton": "bfloat16"},
        _to_bfloat16,
        _from_bfloat16,
    )
    FLOAT32 = "float32", "float32", "float32", {"suffix": "f32", "c": "vf", "c element": "float", "triton": "float32"}

    def __new__(cls, name: str, *_: Any) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        return member

    def __init__(
        self, name: str, computed: str, stored: str, spelling: dict[str, str], pack: Any = None, unpack: Any = None
    ) -> None:
        self.numpy, self.storage = (
            np.dtype(computed),
            np.dtype(stored),
        )  # as it is computed with, and as it lies in memory
        self.is_float, self.is_narrow, self.nbytes = self.numpy.kind == "f", name != computed, self.storage.itemsize
        self.limits = {"b": (0, 1), "i": (INT_MIN, INT_MAX), "f": (-math.inf, math.inf)}[self.numpy.kind]
        self.spelling, self.suffix = spelling, spelling["suffix"]  # the suffix is WGSL's type too
        # From values to what lies in memory, and back.
        self.pack: Callable[[np.ndarray], np.ndarray] = pack or (lambda x: np.asarray(x, self.storage))
        self.unpack: Callable[[np.ndarray], np.ndarray] = unpack or (lambda x: x.astype(self.numpy, copy=False))

    @property
    def computed(self) -> "DType":
        return _BY_KIND[self.numpy.kind]

    @property
    def stored(self) -> "DType":
        return self if self.is_narrow else as_dtype(self.storage)

    def convert(self, x: np.ndarray) -> np.ndarray:
        """The reference of a cast to it."""
        return self.unpack(self.pack(x)) if self.is_float else _saturated(x) if self is INT32 else x != 0

    __repr__ = str.__repr__


BOOL, INT32, FLOAT16, BFLOAT16, FLOAT32 = DType
DTYPES: dict[str, DType] = {dtype: dtype for dtype in DType if not dtype.is_narrow}  # those of a user's tensors
_BY_KIND: dict[str, DType] = {"f": FLOAT32, "i": INT32, "u": INT32, "b": BOOL}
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
        if isinstance(value, Mapping):
            keys = ", ".join(f"{key!r:.40}" for key in list(value)[:4])
            raise DTypeError(f"{what} must be an array, not a dict of {keys}; if those are arguments, write **batch")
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
