"""Element types, and how arrays from outside become one of them."""

from typing import Any, Literal

import numpy as np

from ..errors import DTypeError, Error, UsageError

DType = Literal["float32", "int32", "bool"]
Shape = tuple[int, ...]

# How each type lies in device memory. WGSL has no one-byte loads, so a bool takes a word.
STORAGE: dict[DType, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "int32": np.dtype(np.int32),
    "bool": np.dtype(np.int32),
}
INT_MIN, INT_MAX = -(2**31), 2**31 - 1
_BY_KIND: dict[str, DType] = {"f": "float32", "i": "int32", "u": "int32", "b": "bool"}
_WIDTH: list[DType] = ["bool", "int32", "float32"]
_NUMPY = {name: np.dtype(name) for name in _WIDTH}  # every step asks, and NumPy parses a name each time


def as_dtype(dtype: Any) -> DType:
    """The element type that an array of this NumPy type comes in as."""
    return _BY_KIND[np.dtype(dtype).kind]


def promote(*dtypes: DType) -> DType:
    return max(dtypes, key=_WIDTH.index)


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
    array = as_numeric(value, what)
    natural = _BY_KIND[array.dtype.kind]
    dtype = dtype or natural
    if array.dtype == _NUMPY[dtype]:
        return array
    if natural == "float32" and dtype != "float32":
        raise DTypeError(f"{what} must be {dtype}, but holds {array.dtype}; floats are never cast to {dtype}")
    if dtype == "int32" and array.size and array.itemsize >= 4:
        for extreme in extremes(array):
            if not INT_MIN <= extreme <= INT_MAX:
                raise UsageError(f"{what} holds {extreme}, which does not fit in int32")
    if natural != "float32":
        return array.astype(_NUMPY[dtype])
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype)
    except FloatingPointError:
        largest = np.abs(array[np.isfinite(array)]).max()
        raise UsageError(f"{what} holds a value of size {largest:g}, which does not fit in float32") from None
