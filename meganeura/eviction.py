"""Keeps the cache folder within its bound. An entry is a file or a folder, and its time is that of its last use."""

import contextlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from .errors import UsageError

_DEFAULT_LIMIT = 2**29
_BLOCK = 4096
_FOLDERS = ("plans", "tuned", "c", "cubins", "adapters")
_OURS = re.compile(r"[0-9a-f]{32}(\.draft-\w+)?")  # the folder may hold a user's files too
_room = Counter[tuple[Path, int]]()  # the bytes that this process may add before it looks again


def _limit() -> int:
    text = os.environ.get("MEGANEURA_CACHE_LIMIT") or _DEFAULT_LIMIT
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text))
    raise UsageError(f"MEGANEURA_CACHE_LIMIT must be a number of bytes, such as 2e9, not {text!r}")


def _nbytes(entry: Path) -> int:
    paths = [entry, *entry.rglob("*")] if entry.is_dir() else [entry]
    return sum(max(1, -(-path.lstat().st_size // _BLOCK)) * _BLOCK for path in paths)


def _entries(root: Path) -> Iterator[tuple[int, int, Path]]:
    for entry in (x for folder in _FOLDERS for x in (root / folder).glob("*") if _OURS.fullmatch(x.name)):
        with contextlib.suppress(OSError):  # another process has removed it
            yield entry.lstat().st_mtime_ns, _nbytes(entry), entry


def _shrink(root: Path, most: int) -> None:
    total = 0
    for _, nbytes, entry in sorted(_entries(root), reverse=True):
        if (total := total + nbytes) > most:
            with contextlib.suppress(OSError):
                (shutil.rmtree if entry.is_dir() else os.remove)(entry)


def used(entry: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(entry)


def added(entry: Path) -> None:
    """Removes the least recently used entries if this one needs their room."""
    root, limit = entry.parent.parent, _limit()
    with contextlib.suppress(OSError):
        nbytes = _nbytes(entry)
        _room[root, limit] -= nbytes
        if _room[root, limit] < 0:
            _room[root, limit] = limit // 10  # looking takes time, so it makes room for many entries
            _shrink(root, limit - limit // 10)
