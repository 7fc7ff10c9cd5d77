"""Run times. `open_device` finds a device by name; a schedule then becomes an `Executable`, which is loaded on it."""

from __future__ import annotations

import re
import warnings
from functools import cache
from typing import Any

import numpy as np

from ..errors import DeviceError, UsageError
from ..resources import imported
from . import cuda
from .cpu import Cpu, find_compiler, why_no_compiler
from .device import CodeLaunch, Device
from .executable import Executable
from .interpreter import Interpreted, Interpreter
from .loaded import LoadedExecutable, Timing
from .workspace import Footprint, Workspace


@cache
def _numpy() -> Interpreter:
    warnings.warn(
        f"meganeura found no C compiler that works ({why_no_compiler()}), so it runs on NumPy, many times slower. For "
        "the fast path install gcc or clang, name a compiler in $CC, or run `pip install ziglang`.",
        RuntimeWarning,
        stacklevel=2,
    )
    return Interpreter("cpu (NumPy)", np.float32)


def _wgpu() -> Any:
    return imported(f"{__name__}.wgpu")  # that loads the graphics drivers


@cache
def _warn_of_idle(what: str, why: str) -> None:
    warnings.warn(f"this machine has {what}, but meganeura runs on the CPU: {why}", RuntimeWarning, stacklevel=2)


def _best_gpu(adapter: int) -> Device[Any] | None:
    try:
        return cuda.shared_card(adapter, wraps=True)
    except DeviceError as error:
        no_card = str(error)
    if _wgpu().has_hardware():
        try:
            return _wgpu().shared_gpu(adapter, software=False)
        except DeviceError as error:
            _warn_of_idle("a GPU", str(error))
    if cuda.has_card():
        _warn_of_idle("an NVIDIA card", no_card)
    return None


def open_device(name: str | Device[Any], threads: int | None = None, adapter: int = 0) -> Device[Any] | Interpreter:
    """Where the name has no number, processes with different `adapter`s share out the cards."""
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        raise UsageError(f'device must be a name such as "cpu", not {type(name).__name__}')
    if not re.fullmatch("auto|cpu|reference|(cuda|gpu)(:[0-9]{1,4})?", name):
        raise UsageError(
            f'unknown device {name!r}: the devices are "auto", "cuda", "gpu", "cpu" and "reference", and one of '
            'several cards is "cuda:1" or "gpu:1"'
        )
    kind, _, number = name.partition(":")
    if kind == "reference":
        return Interpreter("reference", np.float64)
    if kind == "cuda":
        return cuda.shared_card(int(number or adapter), wraps=not number)
    if kind == "gpu":
        return _wgpu().numbered_gpu(int(number)) if number else _wgpu().shared_gpu(adapter)
    if kind == "auto" and (gpu := _best_gpu(adapter)):
        return gpu
    return Cpu(compiler, threads) if (compiler := find_compiler()) else _numpy()
