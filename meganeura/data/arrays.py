"""Arrays in memory, by example, and in NumPy's files."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from ..errors import UsageError
from ..formats.files import as_path, reading
from ..ir.types import as_numeric, not_finite
from .dataset import Dataset

_PIECE = 2**22  # values looked at at a time


class Arrays(Dataset):
    """Arrays with an example in each row. They are never copied whole, so memory maps and strided views will do."""

    def __init__(self, data: Any, what: str) -> None:
        self._keys = list(data) if isinstance(data, Mapping) else None
        given = dict(data.items() if isinstance(data, Mapping) else enumerate(data))
        arrays = {key: as_numeric(array, f"{what}[{key!r}]") for key, array in given.items()}
        lengths = {len(array) if array.ndim else 0 for array in arrays.values()}
        if len(lengths) != 1 or 0 in lengths:
            shapes = ", ".join(f"{what}[{key!r}] is {array.shape}" for key, array in arrays.items()) or "there are none"
            raise UsageError(
                f"the arrays of {what} must have one and the same number of rows, at least 1, but {shapes}"
            )
        self._arrays, self._names = list(arrays.values()), [f"{what}[{key!r}]" for key in arrays]
        self._prefetched = any(isinstance(array, np.memmap) for array in given.values())

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, numbers: np.ndarray) -> Any:
        arrays = [array[numbers] for array in self._arrays]
        return tuple(arrays) if self._keys is None else dict(zip(self._keys, arrays))

    def _order(self, seed: int, epoch: int, size: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(self))

    def _flaw(self) -> str | None:
        for name, array in zip(self._names, self._arrays):
            rows = max(1, _PIECE // max(1, array[0].size))
            for start in range(0, len(array), rows) if array.dtype.kind == "f" else ():
                if flaw := not_finite(array[start : start + rows], start):
                    return f"{name} holds {flaw}"
        return None


class Examples(Dataset):
    """What gives one example for one number, as PyTorch's map-style data sets do."""

    _prefetched = False  # it may not be made for threads

    def __init__(self, source: Any, what: str) -> None:
        self._source, self._what = source, what

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, numbers: np.ndarray) -> Any:
        examples = [self._example(number) for number in numbers.tolist()]

        def stacked(key: Any) -> np.ndarray:
            rows = [example[key] for example in examples]
            for name, row in rows:
                if row.shape != rows[0][1].shape:
                    raise UsageError(
                        f"the examples of a batch must have one shape, but {rows[0][0]} is {rows[0][1].shape} and "
                        f"{name} is {row.shape}"
                    )
            return np.stack([row for _, row in rows])

        first = examples[0]
        return (
            {key: stacked(key) for key in first} if isinstance(first, dict) else tuple(map(stacked, range(len(first))))
        )

    def _example(self, number: int) -> Any:
        """Its arrays with their names. They are copies, since the source may fill the same ones for the next."""

        def named(value: Any, *key: Any) -> tuple[str, np.ndarray]:
            name = self._what + "".join(f"[{x!r}]" for x in (number, *key))
            return name, as_numeric(value, name).copy()

        if isinstance(example := self._source[number], Mapping):
            return {key: named(x, key) for key, x in example.items()}
        return [named(x, i) for i, x in enumerate(example)] if isinstance(example, tuple | list) else [named(example)]


@contextmanager
def _reading(given: str | os.PathLike[str], kind: str) -> Iterator[Path]:
    with reading(path := as_path(given, "file")):
        try:
            yield path
        except (ValueError, EOFError, OverflowError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"{path} is not a whole {kind} file of numbers: {error}") from None


def read_npy(path: str | os.PathLike[str]) -> np.memmap[Any, Any]:
    """Opens the .npy file at `path` as a read-only memory map, so it may be larger than memory. Pickles are refused."""
    with _reading(path, ".npy") as file:
        return np.lib.format.open_memmap(file, "r")


def read_npz(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Reads the .npz file at `path` into a dict of arrays. Pickles are refused."""
    with _reading(path, ".npz") as file, zipfile.ZipFile(file) as archive:
        return {name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name)) for name in archive.namelist()}
