"""The checkpoint file. docs/reference/files.md has the format."""

from __future__ import annotations

import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from ..errors import UsageError
from ..formats.files import as_path, sync, write_tensors
from ..ir.blocks import FORMATS, Quantized
from ..staging import move, staging
from .ranks import Ranks

_VERSION = 2
FROZEN = "frozen-{}.safetensors"  # the weights that the checkpoints beside it share, named after their content
PARTIAL = ".partial-"  # starts the name of a folder in which a file is being written


class DamagedError(UsageError):
    """A file that is cut short, or not as it was written."""


class Saved(NamedTuple):
    arrays: dict[str, Any]  # NumPy's, or `Quantized`
    header: dict[str, Any]

    def under(self, kind: str) -> dict[str, Any]:
        return {key.removeprefix(f"{kind}/"): x for key, x in self.arrays.items() if key.startswith(f"{kind}/")}


def _as_words(saved: Saved) -> Saved:
    """As it is written: blocks are their words, and the header has their formats and shapes."""
    blocks = {name: x for name, x in saved.arrays.items() if isinstance(x, Quantized)}
    described = {"blocks": {name: [x.format.name, x.shape] for name, x in blocks.items()}} if blocks else {}
    return Saved(saved.arrays | {name: x.words for name, x in blocks.items()}, saved.header | described)


def _from_words(arrays: dict[str, Any], header: dict[str, Any]) -> Saved:
    for name, (format, shape) in header.pop("blocks", {}).items():
        arrays[name] = x = Quantized(FORMATS[format], tuple(shape), arrays[name])
        if (x.words.shape, x.words.dtype) != (x.format.packed_shape(x.shape), np.int32):
            raise ValueError(f"{name!r} is not in blocks of {format}")
    return Saved(arrays, header)


def _checksum(header: str, arrays: Mapping[str, np.ndarray]) -> str:
    total = zlib.crc32(header.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), zlib.crc32(name.encode(), total))
    return f"{total:08x}"


def _share(folder: Path, arrays: dict[str, Any]) -> str:
    digest, (words, header) = hashlib.sha256(), _as_words(Saved(arrays, {}))
    for name, array in sorted(words.items()):
        digest.update(f"{name} {header.get('blocks', {}).get(name, array.shape)}".encode())
        digest.update(array.reshape(-1).data)
    path = folder / FROZEN.format(digest.hexdigest()[:16])
    try:
        _read(path)
    except UsageError:
        write(path, Saved(arrays, {}))
    return path.name


def write(path: str | os.PathLike[str], saved: Saved, frozen: Collection[str] = ()) -> None:
    """Whole or not at all, and on the disk when it returns. The `frozen` arrays go to a file of their own, once."""
    path = as_path(path, "file")
    if shared := {name: saved.arrays[name] for name in frozen}:
        own = {name: array for name, array in saved.arrays.items() if name not in shared}
        saved = Saved(own, {**saved.header, "frozen": _share(path.parent, shared)})
    saved = _as_words(saved)
    header, home = json.dumps({"version": _VERSION, **saved.header}), path.parent
    try:
        with staging(home, PARTIAL) as folder:
            written = folder / "checkpoint"
            # One entry, because safetensors orders several at random.
            metadata = {"meganeura": f'{header[:-1]}, "crc32": "{_checksum(header, saved.arrays)}"}}'}
            write_tensors(written, saved.arrays, metadata)
            move(written, path)
        sync(home)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot write the checkpoint {path}: {getattr(error, 'strerror', error)}") from None


def frozen_file(path: Path) -> Path | None:
    """The one that a checkpoint needs, unless it is damaged."""
    with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError), safe_open(path, "numpy") as file:
        return path.with_name(json.loads(file.metadata()["meganeura"])["frozen"])
    return None


def _from_version_1(header: dict[str, Any]) -> None:
    header["changing"] = {"model": {}, "optimizer": []}
    if run := header.get("run"):
        best, position, config = run.pop("best"), run["position"], run["config"]
        run |= {"ranking": [] if best is None else [best], "data": {}, "models": []}
        position |= {"mark": 0, "shuffled": bool(config.get("shuffle", True))}
        if position["examples"] is None:  # its offset counted those
            position["batches"] = position["offset"]


def read(path: str | os.PathLike[str]) -> Saved:
    if (path := as_path(path, "file")).is_dir():
        raise UsageError(f"{path} is a folder; name one checkpoint in it, or continue its run with fit's resume=True")
    arrays, header = _read(path)
    if "progress" not in header:
        raise UsageError(f"{path} has only the frozen weights of a run; name a checkpoint beside it, or the folder")
    if name := header.pop("frozen", None):
        if not re.fullmatch(FROZEN.format("[0-9a-f]{16}"), str(name)) or not path.with_name(name).is_file():
            raise DamagedError(f"the checkpoint {path} needs its run's frozen weights beside it, in {name}")
        arrays |= _read(path.with_name(name)).arrays
    if header.pop("version") == 1:
        _from_version_1(header)
    return Saved(arrays, header)


def _read(path: Path) -> Saved:
    try:
        with open(path, "rb") as raw:  # `open` names the cause better
            if raw.read(4) == b"PK\3\4":
                raise UsageError(
                    f"{path} is not a checkpoint but a zip file, as np.savez and torch.save write; "
                    "read it with np.load or torch.load, and pass that to load_state_dict"
                )
        with safe_open(path, "numpy") as file:
            if not isinstance(header := json.loads((file.metadata() or {}).get("meganeura", "null")), dict):
                raise UsageError(
                    f"{path} is not a checkpoint; for plain weights write "
                    "model.load_state_dict(safetensors.numpy.load_file(path))"
                )
            if (version := header["version"]) not in range(1, _VERSION + 1):
                raise UsageError(
                    f"{path} has format version {version}, but this meganeura reads up to {_VERSION}; upgrade it"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if header.pop("crc32") != _checksum(json.dumps(header), arrays):
                raise ValueError("it does not match its checksum")
            return _from_words(arrays, header)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read the checkpoint {path}: {error.strerror or error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"cannot read the checkpoint {path}, which is damaged or of another kind: {error}") from None


def shared(ranks: Ranks, find: Callable[[], Saved | None], sender: int = 0) -> Saved | None:
    """What one rank finds, on all of them. So they need no file system in common."""
    with ranks.together():
        saved = find() if ranks.rank == sender else None
        if ranks.size > 1:
            sent = saved and _as_words(saved)
            header = json.loads(ranks.share(json.dumps(sent and sent.header).encode(), sender))
            content = ranks.share(save(sent.arrays) if sent else b"", sender)
            saved = saved or (None if header is None else _from_words(load(content), header))
    return saved
