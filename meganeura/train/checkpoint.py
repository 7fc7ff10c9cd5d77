"""A trainer's state as a safetensors file. docs/training.md describes the format."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..errors import UsageError
from ..ir import Variable
from ..ir.types import as_dtype
from ..ops.state import load_values
from ..optim import Optimizer
from ..program.tracing import Arguments
from .update import OptimizerState

_VERSION = 1


class Saved(NamedTuple):
    arrays: dict[str, np.ndarray]  # "model/NAME", and "MOMENT/NAME" for each trained parameter
    updates: dict[str, int]  # applied, for each trained parameter
    progress: dict[str, int]
    # A function's parameters are found only by tracing it, so the file keeps the shapes that found them.
    batches: Sequence[Arguments]


def blank(shapes: Any, keywords: Sequence[str] = ()) -> Arguments:
    """A batch that takes no memory, of the given (shape, type) pairs."""
    arrays = [np.broadcast_to(np.zeros((), as_dtype(dtype)), shape) for shape, dtype in shapes]
    return Arguments(arrays, tuple(keywords))


def _unique(named: Mapping[str, Variable]) -> dict[str, Variable]:
    """A tied weight under its first name only."""
    return {name: variable for variable, name in {v: name for name, v in reversed(list(named.items()))}.items()}


def gather(
    named: Mapping[str, Variable], state: OptimizerState, progress: dict[str, int], batches: Sequence[Arguments]
) -> Saved:
    arrays, updates = {}, {}
    counts = {count: int(count.read()) for count in set(state.counts.values())}
    for name, variable in _unique(named).items():
        arrays[f"model/{name}"] = variable.read()
        if variable in state.moments:
            arrays |= {f"{kind}/{name}": moment.read() for kind, moment in state.moments[variable].items()}
            updates[name] = counts[state.counts[variable]]
    return Saved(arrays, updates, progress, batches)


def restore(saved: Saved, named: Mapping[str, Variable], optimizer: Optimizer) -> OptimizerState:
    """Loads the model's values and gives the optimizer's. After an error nothing has changed."""
    state = OptimizerState()
    for count in set(saved.updates.values()):
        cohort = [named[name] for name, own in saved.updates.items() if own == count and name in named]
        state.add(cohort, optimizer, count)
    variables = {f"model/{name}": variable for name, variable in named.items()}
    for name in saved.updates.keys() & named.keys():
        variables |= {f"{kind}/{name}": moment for kind, moment in state.moments[named[name]].items()}
    load_values(variables, saved.arrays)
    return state


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    batches = [{"shapes": [(x.shape, x.dtype.name) for x in b.arrays], "keywords": b.keywords} for b in saved.batches]
    header = json.dumps({"version": _VERSION, "updates": saved.updates, "progress": saved.progress, "batches": batches})
    try:
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
            written = Path(folder, "checkpoint")
            written.touch()
            mode = written.stat().st_mode  # the umask's; safetensors makes a file that only its owner can read
            save_file(saved.arrays, written, {"meganeura": header})
            written.chmod(mode)
            with written.open("r+b") as file:
                os.fsync(file.fileno())
            written.replace(path)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot write the checkpoint {path}: {getattr(error, 'strerror', error)}") from None


def read(path: str | os.PathLike[str]) -> Saved:
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["meganeura"])
            version = header["version"]
            if version == _VERSION:
                progress = {key: int(header["progress"][key]) for key in ("steps", "skipped", "seed")}
                updates = {name: int(count) for name, count in dict(header["updates"]).items()}
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return Saved(arrays, updates, progress, [blank(**batch) for batch in header["batches"]])
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read the checkpoint {path}: {error}") from None
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{path} was not written by Trainer.save; load plain weights with load_state_dict") from None
    raise UsageError(f"{path} has format version {version}, but this meganeura reads version {_VERSION}; upgrade it")
