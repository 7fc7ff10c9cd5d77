"""Run times. `open_device` finds a device by name; a schedule then becomes an `Executable`, which is loaded on it."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import numpy as np

from ..errors import UsageError
from ..resources import imported
from .cpu import Cpu, find_compiler
from .device import CodeLaunch, Device
from .executable import Executable
from .interpreter import Interpreted, Interpreter
from .loaded import LoadedExecutable, Timing
from .workspace import Footprint, Workspace


@cache
def _numpy() -> Interpreter:
    warnings.warn(
        "meganeura found no C compiler, so it runs on NumPy, many times slower. For the fast path install gcc or "
        "clang, name a compiler in $CC, or run `pip install ziglang`.",
        RuntimeWarning,
        stacklevel=2,
    )
    return Interpreter("cpu (NumPy)", np.float32)


def open_device(name: str | Device[Any], threads: int | None = None, adapter: int = 0) -> Device[Any] | Interpreter:
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        raise UsageError(f'device must be a name such as "cpu", not {type(name).__name__}')
    if name == "reference":
        return Interpreter("reference", np.float64)
    if name not in ("auto", "cpu", "gpu"):
        raise UsageError(f'unknown device {name!r}: the devices are "auto", "cpu", "gpu" and "reference"')
    if name != "cpu":
        gpu = imported(f"{__name__}.wgpu")  # that loads the graphics drivers
        if name == "gpu" or gpu.has_hardware():
            return gpu.shared_gpu(adapter)
    return Cpu(compiler, threads) if (compiler := find_compiler()) else _numpy()
