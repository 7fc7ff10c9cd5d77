"""Records in the cache folder, each under all that it depends on.

A file is the SHA-256 of its name and its JSON, a line end, and that JSON. It appears whole or not at all, and one that
does not match its digest counts as missing. Records hold no data of the model's, and may be deleted at any time.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from . import eviction
from .resources import cache_dir, egglog_version, resource
from .staging import move, staging

_FORMAT = 1


@cache
def build() -> str:
    """Stands for the version. Unlike a version number, it also changes with each edit of a checkout."""
    digest = hashlib.sha256(egglog_version().encode())
    sources = [Path(__file__).parent.rglob("*.py"), *(resource(x).rglob("*.*") for x in ("rewrites", "kernels"))]
    for path in (path for paths in sources for path in sorted(paths)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Record:
    def __init__(self, folder: str, key: Any) -> None:
        self._path = cache_dir() / folder / hashlib.sha256(ascii((_FORMAT, key)).encode()).hexdigest()[:32]

    def _digest(self, content: bytes) -> bytes:
        return hashlib.sha256(self._path.name.encode() + content).hexdigest().encode()

    def write(self, value: Any) -> None:
        content = json.dumps(value).encode()
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with staging(self._path.parent, f"{self._path.name}.draft-") as folder:
                (draft := folder / "entry").write_bytes(self._digest(content) + b"\n" + content)
                move(draft, self._path)
            eviction.added(self._path)

    def read(self) -> Any:
        """None if there is no sound one."""
        try:
            digest, _, content = self._path.read_bytes().partition(b"\n")
        except OSError:
            return None
        eviction.used(self._path)
        return json.loads(content) if digest == self._digest(content) else None
