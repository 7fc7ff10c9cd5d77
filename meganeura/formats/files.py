"""JSON and safetensors files, and folders of them in Hugging Face's layout."""

from __future__ import annotations

import errno
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..errors import UsageError
from ..ir.types import FLOAT32, DType, Shape
from ..resources import extra
from ..staging import move, staging

Folder = str | os.PathLike[str]
_VERSION = "1"  # in the metadata of the weights that we write
_FLOATS, _INTEGERS = ("F32", "F16", "BF16", "F64"), ("I32", "I64")


def as_path(given: str | os.PathLike[str], kind: str = "folder") -> Path:
    if not isinstance(given, str | os.PathLike) or given == "" or "\0" in str(given):
        shown = repr(given) if isinstance(given, str | os.PathLike | None) else type(given).__name__
        raise UsageError(f"expected the name of a {kind}, not {shown}")
    return Path(os.path.expanduser(given))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise UsageError(f"{path} is cut short, damaged or not a safetensors file: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = path.read_bytes()
    try:
        values = json.loads(content)  # which, given bytes, skips a byte-order mark
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold a JSON object, not {type(values).__name__}")
    return values


def as_json(values: Mapping[str, Any]) -> bytes:
    return json.dumps(values, indent=2, sort_keys=True).encode() + b"\n"


@dataclass
class Stored:
    """A tensor in a file, of which only the header has been read."""

    path: Path
    name: str
    shape: Shape
    dtype: str

    @property
    def held(self) -> DType:
        """The type in which a model holds it by default."""
        return FLOAT32

    def read(self) -> Any:
        if self.dtype == "BF16":
            extra("ml_dtypes", "hub")  # teaches NumPy the type
        # Opened for each tensor, so that the pages of a large file do not pile up in this process.
        with reading(self.path), safe_open(self.path, "numpy") as file:
            array = file.get_tensor(self.name)
        return array.astype(np.float32) if self.dtype == "BF16" else array


def read_header(path: Path) -> dict[str, Stored]:
    with reading(path), safe_open(path, "numpy") as file:
        if (version := (file.metadata() or {}).get("meganeura", _VERSION)) != _VERSION:
            if version.startswith("{"):
                raise UsageError(f"{path} is a checkpoint; build its model and use mn.load_weights")
            raise UsageError(f"{path} has format version {version:.20}, but this meganeura reads version {_VERSION}")
        parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {name: Stored(path, name, tuple(x.get_shape()), x.get_dtype()) for name, x in parts.items()}


def misfits(stored: Mapping[str, Stored], wanted: Mapping[str, Any]) -> list[str]:
    """What keeps the stored tensors from becoming the wanted ones of the same names."""
    problems = []
    for name in (name for name in stored if name in wanted):
        types = _INTEGERS if wanted[name].dtype == "int32" else _FLOATS
        if stored[name].shape != wanted[name].shape:
            problems.append(f"{name!r} has shape {stored[name].shape}, not {wanted[name].shape}")
        elif stored[name].dtype not in types:
            problems.append(f"{name!r} has type {stored[name].dtype}, not {' or '.join(types)}")
    return problems


def listed(*kinds: list[str]) -> str:
    """Problems in one line, with only the first few of each kind."""
    return "; ".join(x for kind in kinds for x in (kind if len(kind) <= 12 else [*kind[:10], f"{len(kind) - 10} more"]))


def sync(path: Path) -> None:
    """Returns when a file, or the names in a folder, are on the disk."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
            import fcntl

            with suppress(OSError):  # network drives lack it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # as for a folder that a container shares with its host
            raise
    finally:
        os.close(descriptor)


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """A new safetensors file, which is on the disk when this returns."""
    path.touch()
    mode = path.stat().st_mode  # the umask's; safetensors makes a file that only its owner can read
    # safetensors takes an array's memory as it lies.
    save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, path, metadata)
    with suppress(PermissionError):  # some drives, such as FAT's, have no modes
        path.chmod(mode)
    sync(path)


def write_folder(folder: Path, name: str, tensors: dict[str, np.ndarray], others: Mapping[str, bytes]) -> None:
    """Writes the safetensors file `name` and other files. None replaces an old one until all are on the disk."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with staging(folder, ".saving-") as drafts:
            for other, content in others.items():
                for home in drafts, folder:
                    Path(home, other).parent.mkdir(exist_ok=True)
                (drafts / other).write_bytes(content)
                sync(drafts / other)
            # transformers wants to be told that the layouts are PyTorch's.
            write_tensors(drafts / name, tensors, {"format": "pt", "meganeura": _VERSION})
            for each in (name, *others):
                move(drafts / each, folder / each)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot write to {folder}: {getattr(error, 'strerror', error)}") from None
