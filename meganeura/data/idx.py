"""IDX, the format of MNIST and Fashion-MNIST."""

from __future__ import annotations

import gzip
import math
import os
import zlib

import numpy as np

from ..errors import UsageError
from ..formats.files import as_path

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """Reads the array in the IDX file at `path`, such as one of MNIST's. The file may be gzipped."""
    try:
        content = as_path(path, "file").read_bytes()
        # By content, not by name: browsers unzip downloads and keep the .gz.
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES or len(content) < 4 + 4 * content[3]:
        raise UsageError(f"{path} is not an IDX file: it does not start with an IDX header")
    dtype, start = np.dtype(_TYPES[content[2]]), 4 + 4 * content[3]
    shape = tuple(np.frombuffer(content[4:start], ">u4").tolist())
    if len(content) - start != (nbytes := math.prod(shape) * dtype.itemsize):
        raise UsageError(
            f"{path} is damaged: shape {shape} takes {nbytes:,} bytes, but it has {len(content) - start:,}"
        )
    try:
        return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
    except ValueError:
        raise UsageError(f"{path} is damaged: no array has the shape {shape}") from None
