"""Token ids in files that together may be larger than memory."""

from __future__ import annotations

import bisect
import glob
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import RangeError, UsageError
from ..formats.files import as_path, reading
from ..ir.types import INT32, as_array, as_numeric, extremes
from ..ops.arguments import integer, is_several
from ..staging import move
from .arrays import read_npy
from .dataset import Dataset

Place = str | os.PathLike[str]
SUFFIXES = (".npy", ".bin")
# llm.c's shards start with 256 words: a mark for the type, a version and the number of tokens.
_MARKS, _HEADER = {20240520: ("<u2", 1), 20240801: ("<u4", 7)}, 1024

_PIECE = 2**22  # tokens read at a time, where all are


class _Shard(NamedTuple):
    path: Path
    dtype: np.dtype[Any]
    offset: int
    tokens: int

    def read(self, start: int, count: int) -> np.ndarray:
        with reading(self.path):
            ids = np.fromfile(self.path, self.dtype, count, offset=self.offset + start * self.dtype.itemsize)
        if len(ids) < count:
            raise UsageError(f"{self.path} has become shorter since it was opened")
        return ids


def _paths(place: Place) -> list[Path]:
    if os.path.isfile(place := as_path(place, "shard or a folder of shards")):
        return [place]
    if os.path.isdir(place):
        found = [path for path in place.iterdir() if path.suffix in SUFFIXES and not path.name.startswith(".")]
    else:
        found = [Path(name) for name in glob.glob(os.fspath(place))]
    if not found:
        raise UsageError(f"there are no shards (.npy or .bin) at {place}")
    return sorted(found, key=lambda path: path.parts)  # Windows would order paths without regard to case


def _open(path: Path, dtype: Any) -> _Shard:
    if path.suffix == ".npy":
        array = read_npy(path)
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise UsageError(
                f"{path} must hold token ids, integers in row order, but holds {array.dtype} {array.shape}"
            )
        return _Shard(path, array.dtype, array.offset, array.size)
    with reading(path):
        size, words = path.stat().st_size, np.fromfile(path, "<i4", 3).tolist()
    if len(words) == 3 and words[0] in _MARKS:
        stored, version = _MARKS[words[0]]
        if words[1] > version:
            raise UsageError(
                f"{path} has llm.c's format version {words[1]}, but this meganeura reads version {version}"
            )
        shard = _Shard(path, np.dtype(stored), _HEADER, words[2])
    elif dtype in ("uint8", "uint16", "uint32", "int32", "int64"):
        shard = _Shard(path, np.dtype(dtype), 0, size // np.dtype(dtype).itemsize)
    else:
        raise UsageError(
            f"{path} does not say what type its tokens have; give dtype as uint8, uint16, uint32, int32 or int64"
        )
    if shard.offset + shard.tokens * shard.dtype.itemsize != size:
        raise UsageError(f"{path} is damaged: {size:,} bytes are not {shard.tokens:,} tokens of {shard.dtype}")
    return shard


class TokenShards(Dataset):
    """A data set of token files that may be larger than memory, for pretraining a language model.

    The files are read as one stream, which is cut into sequences. A batch is a pair of inputs and next-token targets.
    The shuffle covers all sequences and is computed rather than stored, so memory does not grow with the data.

    Args:
        shards: A folder, a file, a pattern such as "train-*.npy", or a list of those. [Three
            formats](files.md#token-shards) are read.
        length: The tokens in a sequence.
        dtype: The type of the tokens in files that have no header, such as "uint16".

    Attributes:
        tokens: The number of tokens in all files.
    """

    _has_target = True

    def __init__(self, shards: Place | Iterable[Place], length: int, dtype: Any = None) -> None:
        places: Any = shards if is_several(shards) else [shards]
        dtype = dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name
        self._shards = [_open(path, dtype) for place in places for path in _paths(place)]
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in self._shards)]
        self.length, self.tokens = integer("TokenShards", "length", length, 1), self._starts[-1]
        if self.tokens <= length:
            raise UsageError(
                f"sequences of {length} need at least {length + 1} tokens, but the shards hold {self.tokens}"
            )

    def __len__(self) -> int:
        return (self.tokens - 1) // self.length

    def _largest(self) -> int:
        """The largest id. It reads every shard."""
        pieces = ((x, start) for x in self._shards for start in range(0, x.tokens, _PIECE))
        return max(int(x.read(start, min(_PIECE, x.tokens - start)).max()) for x, start in pieces)

    def __getitem__(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.empty((np.size(numbers), self.length + 1), np.int64)
        for row, number in zip(rows, np.ravel(numbers).tolist()):
            if not 0 <= number < len(self):
                raise RangeError(f"there is no sequence {number}; the shards hold {len(self)}")
            at = number * self.length
            while len(row):
                i = bisect.bisect(self._starts, at) - 1
                count = min(len(row), self._starts[i + 1] - at)
                row[:count] = self._shards[i].read(at - self._starts[i], count)
                row, at = row[count:], at + count
        rows = rows.reshape(*np.shape(numbers), -1)
        return rows[..., :-1], rows[..., 1:]


def write_shards(folder: Place, documents: Iterable[Any], tokens_each: int = 2**26) -> list[Path]:
    """Writes token ids into .npy files for `data.TokenShards`, and returns their paths.

    Args:
        folder: Where to write. It must not hold shards already.
        documents: Rows of token ids, which are joined with nothing between them. It may be a generator, since only one
            shard is in memory at a time.
        tokens_each: The tokens in a shard.
    """
    if not np.iterable(documents):
        raise UsageError(f"documents must be rows of token ids, not {type(documents).__name__}")
    home, paths = as_path(folder), list[Path]()
    room, used = np.empty(integer("write_shards", "tokens_each", tokens_each, 1), np.int32), 0

    def flush() -> None:
        least, greatest = extremes(room[:used])
        paths.append(home / f"{len(paths):06}.npy")
        with open(draft := home / ".partial", "wb") as file:
            np.save(file, room[:used].astype(np.uint16) if least >= 0 and greatest < 2**16 else room[:used])
        move(draft, paths[-1])

    try:
        home.mkdir(parents=True, exist_ok=True)
        if any(path.suffix in SUFFIXES for path in home.iterdir()):
            raise UsageError(f"{folder} holds shards already; new ones would be mixed with them")
        for number, document in enumerate(documents):
            if (ids := as_numeric(document, f"document {number}")).ndim != 1:
                raise UsageError(f"document {number} must be a row of token ids, not of shape {ids.shape}")
            ids = as_array(ids, f"document {number}", INT32) if len(ids) else room[:0]
            while len(ids):
                count = min(len(ids), len(room) - used)
                room[used : used + count], ids, used = ids[:count], ids[count:], used + count
                if used == len(room):
                    flush()
                    used = 0
        if used:
            flush()
    except OSError as error:
        raise UsageError(f"cannot write shards to {folder}: {error}") from None
    return paths
