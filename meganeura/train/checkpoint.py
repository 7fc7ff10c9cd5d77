"""A trainer's state as a safetensors file. docs/training.md describes the format."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..errors import UsageError
from ..ir import Variable
from ..ops.state import load_values
from ..optim import Optimizer
from .update import OptimizerState

_VERSION = 1


class Saved(NamedTuple):
    arrays: dict[str, np.ndarray]  # "model/NAME", and "MOMENT/NAME" for each trained parameter
    updates: dict[str, int]  # applied, for each trained parameter
    progress: dict[str, int]


def _unique(named: Mapping[str, Variable]) -> dict[str, Variable]:
    """A tied weight under its first name only."""
    return {name: variable for variable, name in {v: name for name, v in reversed(list(named.items()))}.items()}


def gather(named: Mapping[str, Variable], state: OptimizerState, progress: dict[str, int]) -> Saved:
    arrays, updates = {}, {}
    counts = {count: int(count.read()) for count in set(state.counts.values())}
    for name, variable in _unique(named).items():
        arrays[f"model/{name}"] = variable.read()
        if variable in state.moments:
            arrays |= {f"{kind}/{name}": moment.read() for kind, moment in state.moments[variable].items()}
            updates[name] = counts[state.counts[variable]]
    return Saved(arrays, updates, progress)


def restore(saved: Saved, named: Mapping[str, Variable], optimizer: Optimizer) -> OptimizerState:
    """Loads the model's values and gives the optimizer's. After an error nothing has changed."""
    state = OptimizerState()
    for count in set(saved.updates.values()):
        cohort = [named[name] for name, own in saved.updates.items() if own == count and name in named]
        state.add(cohort, optimizer, count)
    variables = {f"model/{name}": variable for name, variable in named.items()}
    for name in saved.updates.keys() & named.keys():
        variables |= {f"{kind}/{name}": moment for kind, moment in state.moments[named[name]].items()}
    try:
        load_values(variables, saved.arrays)
    except UsageError as error:
        raise UsageError(f"the checkpoint is of another model or optimizer: {error}") from None
    return state


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    header = json.dumps({"version": _VERSION, "updates": saved.updates, "progress": saved.progress})
    try:
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
            written = Path(folder, "checkpoint")
            save_file(saved.arrays, written, {"meganeura": header})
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
                return Saved({name: file.get_tensor(name) for name in file.keys()}, dict(header["updates"]), progress)  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read the checkpoint {path}: {error}") from None
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{path} was not written by Trainer.save; load plain weights with load_state_dict") from None
    raise UsageError(f"{path} has format version {version}, but this meganeura reads version {_VERSION}; upgrade it")
