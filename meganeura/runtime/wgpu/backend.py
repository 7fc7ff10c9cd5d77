"""A GPU as a device."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import wgpu

from ...codegen.wgsl.emit import WgslKernel, emit
from ...codegen.wgsl.shader import ShaderLaunch, shader
from ...errors import DeviceError, Error
from ...ir.kernel import Kernel
from ...process import usable_bytes
from ...schedule import Plan
from ..device import CodeLaunch, Device, Launcher
from . import native
from .context import Context, GpuMemory
from .driver import adapters, cause, guarded, is_software, preferred
from .launcher import GpuLauncher
from .targets import target_of

# The limits that the kernels can use more of, at the values that WebGPU guarantees.
DEFAULT_LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-buffer-binding-size": 2**27,
    "max-buffer-size": 2**28,
    "max-compute-workgroup-storage-size": 2**14,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
}
_NO_ADAPTER = (
    "no GPU adapter was found. Install the Vulkan, Metal or Direct3D 12 driver of your GPU (on Debian, "
    'mesa-vulkan-drivers also has a software one), or use device="cpu"'
)


class Gpu(Device[GpuMemory]):
    """An adapter, with all that it offers or with the given `limits`."""

    Code = WgslKernel

    @guarded
    def __init__(self, limits: dict[str, int] | None = None, number: int = 0) -> None:
        if not preferred():
            raise DeviceError(_NO_ADAPTER)
        adapter = adapters()[number]
        features = [] if limits else sorted({"timestamp-query"} & adapter.features)
        limits = limits or {name: adapter.limits[name] for name in DEFAULT_LIMITS}
        self.space = self
        self.name = f"gpu ({adapter.info['device']})"
        self.is_software = is_software(adapter.info)
        self.capacity = math.inf if adapter.info["adapter_type"] == "DiscreteGPU" else usable_bytes()
        self.target = target_of(adapter.info, limits)
        try:
            self.device = native.open_device(adapter, features, limits)
            self._context = Context(self.device, self.name, adapter.info)
        except (wgpu.GPUError, Error, RuntimeError) as error:
            why = cause(error) if isinstance(error, wgpu.GPUError) else " ".join(str(error).split())
            about = f"{adapter.info['device']}, through {adapter.info['backend_type']}"
            raise DeviceError(f"the adapter gpu:{number} ({about}) does not work: {why}") from None

    @guarded
    def allocate(self, nbytes: int) -> GpuMemory:
        self._context.queue.wait()  # memory that was let go is free only once the calls that use it are done
        return GpuMemory(self._context, nbytes)

    def emit(self, kernel: Kernel, variant: int = 0) -> Any:
        code = emit(kernel, self.target, variant)
        return self.emit(kernel) if variant and code and self._cuts_short(code) else code

    def _cuts_short(self, code: WgslKernel) -> bool:
        return code.longest_loop > self.target.max_loop

    def source(self, code: WgslKernel, name: str) -> str:
        return shader([ShaderLaunch(0, code, [(None, 0, 0)] * len(code.types))]).code

    @guarded
    def load(self, plan: Plan[CodeLaunch]) -> Launcher:
        if any(self._cuts_short(launch.code) for launch in plan.launches):
            raise DeviceError(f'this attention is too long for the software adapter {self.name}; use device="cpu"')
        return GpuLauncher(self, self._context, plan)

    @guarded
    def read_all(self, ranges: Sequence[tuple[GpuMemory, int, int]]) -> list[np.ndarray]:
        """Waits for the device once, not once for each."""
        starts = [0, *accumulate(nbytes for *_, nbytes in ranges)]
        if len(ranges) < 2 or starts[-1] > self.target.max_bytes:
            return super().read_all(ranges)
        data = self._context.queue.read([(memory.buffer, offset, nbytes) for memory, offset, nbytes in ranges])
        return np.split(data, starts[1:-1])


def shared_gpu(turn: int = 0, software: bool = True) -> Gpu:
    """The process's one device on the best adapter that works. The turns go round the cards of one kind."""
    failures: list[str] = []
    for number in (x for x in preferred(turn) if software or not is_software(adapters()[x].info)):
        if not isinstance(gpu := _opened(number), str):
            if failures:
                warnings.warn(f"meganeura runs on {gpu.name}, because {'; '.join(failures)}", RuntimeWarning, 1)
            return gpu
        failures.append(gpu)
    raise DeviceError("; ".join(failures) or _NO_ADAPTER)


def numbered_gpu(number: int) -> Gpu:
    """By its place among all the adapters."""
    if number >= max(1, len(adapters())):
        raise DeviceError(
            f"there is no adapter gpu:{number}; `meganeura devices` lists the {len(adapters())} that there are"
        )
    if isinstance(gpu := _opened(number), str):
        raise DeviceError(gpu)
    return gpu


@cache
def _opened(number: int) -> Gpu | str:
    """The device, or why there is none."""
    try:
        return Gpu(number=number)
    except DeviceError as error:
        return str(error)
