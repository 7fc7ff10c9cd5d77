"""Files that appear whole or not at all: each is written in a folder beside its place, and then moved."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PAUSES = 0.01, 0.03, 0.1, 0.3, 1.0  # seconds


@contextmanager
def staging(home: Path, prefix: str) -> Iterator[Path]:
    """A new folder in `home`, for the length of the block.

    Not tempfile's: on Windows that tries names for hours where it may not write, and what is moved out of it stays
    closed to other users.
    """
    (folder := home / f"{prefix}{os.urandom(6).hex()}").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def is_in_use(error: OSError) -> bool:
    """Windows neither moves, replaces nor deletes a file that is open or mapped, in any process."""
    return getattr(error, "winerror", None) in (5, 32)  # access denied, and a sharing violation


def move(draft: Path, path: Path) -> None:
    """Replaces what is there. It waits a moment for a virus scanner or another reader to close either file."""
    for pause in _PAUSES:
        try:
            return os.replace(draft, path)
        except OSError as error:
            if not is_in_use(error):
                raise
        time.sleep(pause)
    os.replace(draft, path)
