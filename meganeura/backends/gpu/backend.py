"""Runs a plan on a GPU."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import wgpu

from ...errors import CompileError, DeviceError
from ...ir import Target
from ...ir.kernel import Kernel
from ...schedule import Plan
from ..device import Device, Executable, Memory
from . import native
from .emit import emit, with_prelude

# The limits that the kernels can use more of, at the values that WebGPU guarantees.
DEFAULT_LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-buffer-binding-size": 2**27,
    "max-buffer-size": 2**28,
    "max-compute-workgroup-storage-size": 2**14,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
}
_IN_FLIGHT = 4  # calls queued ahead of the device: enough to keep it busy, few enough to bound the uploads' memory
_SOFTWARE_LOOP_LIMIT = 60000  # Mesa's software adapter silently ends a thread's loops soon after this
_KINDS = ["DiscreteGPU", "IntegratedGPU", "Unknown", "CPU"]


@cache
def _best_adapter() -> Any:
    # Mesa looks for a Wayland display, and without this variable prints errors that are none.
    unset = "XDG_RUNTIME_DIR" not in os.environ
    os.environ.setdefault("XDG_RUNTIME_DIR", os.devnull)
    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    finally:
        if unset:
            del os.environ["XDG_RUNTIME_DIR"]
    # OpenGL is left out: its adapters repeat the others', with fewer abilities.
    adapters = [a for a in found if not a.info["backend_type"].startswith("OpenGL")]
    return min(adapters, key=lambda a: _KINDS.index(a.info["adapter_type"]), default=None)


def has_hardware() -> bool:
    return _best_adapter() is not None and _best_adapter().info["adapter_type"] != "CPU"


@cache
def default_gpu() -> Gpu:
    return Gpu()


class GpuMemory(Memory):
    def __init__(self, device: Any, nbytes: int) -> None:
        self._queue = device.queue
        try:
            self.buffer = device.create_buffer(size=nbytes, usage="STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUError as error:
            raise DeviceError(f"the GPU cannot allocate {nbytes:,} more bytes: {error.message}") from None

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        return np.frombuffer(self._queue.read_buffer(self.buffer, offset, nbytes), np.uint8)

    def write(self, offset: int, data: np.ndarray) -> None:
        self._queue.write_buffer(self.buffer, offset, data)


class Gpu(Device[GpuMemory]):
    """The best adapter, with all that it offers or with the given `limits`."""

    def __init__(self, limits: dict[str, int] | None = None) -> None:
        if (adapter := _best_adapter()) is None:
            raise DeviceError(
                "no GPU adapter was found. Install the Vulkan, Metal or Direct3D 12 driver of your GPU (on Debian, "
                'mesa-vulkan-drivers also has a software one), or use device="cpu"'
            )
        limits = limits or {name: adapter.limits[name] for name in DEFAULT_LIMITS}
        self.device = adapter.request_device_sync(required_limits=limits)
        self.name = f"gpu ({adapter.info['device']})"
        self.is_software = adapter.info["adapter_type"] == "CPU"
        self.shared_bytes = limits["max-compute-workgroup-storage-size"]
        self.target = Target(
            launch_seconds=3e-6,
            bytes_per_second=2e12,
            ops_per_second=2e13,
            matmul_flops=3e13,
            max_buffers=min(30, limits["max-storage-buffers-per-shader-stage"]),
            max_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]) // 256 * 256,
            alignment=256,
            parallel_results=2**22,
        )
        self.submissions: deque[int] = deque()
        self.pipeline = lru_cache(maxsize=512)(self._pipeline)

    def allocate(self, nbytes: int) -> GpuMemory:
        return GpuMemory(self.device, nbytes)

    def source(self, kernel: Kernel, name: str) -> str:
        return emit(kernel, self.shared_bytes).code

    def load(self, plan: Plan) -> Executable:
        return _GpuExecutable(self, plan)

    def read_all(self, ranges: Sequence[tuple[GpuMemory, int, int]]) -> list[np.ndarray]:
        """Waits for the device once, not once for each."""
        starts = [0, *accumulate(nbytes for *_, nbytes in ranges)]
        if len(ranges) < 2 or starts[-1] > self.target.max_bytes:
            return super().read_all(ranges)
        staging, encoder = (
            self.device.create_buffer(size=starts[-1], usage="COPY_DST|MAP_READ"),
            self.device.create_command_encoder(),
        )
        for (memory, offset, nbytes), start in zip(ranges, starts):
            encoder.copy_buffer_to_buffer(memory.buffer, offset, staging, start, nbytes)
        self.device.queue.submit([encoder.finish()])
        staging.map_sync("READ")
        data = np.frombuffer(staging.read_mapped(), np.uint8)
        staging.destroy()
        return np.split(data, starts[1:-1])

    def _pipeline(self, code: str, slots: int) -> tuple[Any, Any]:
        """A shader's pipeline, and the layout of its bindings."""
        entries = [{"binding": slot, "visibility": "COMPUTE", "buffer": {"type": "storage"}} for slot in range(slots)]
        try:
            bindings = self.device.create_bind_group_layout(entries=entries)
            layout = self.device.create_pipeline_layout(bind_group_layouts=[bindings])
            stage = {"module": native.trusted_shader(self.device, with_prelude(code)), "entry_point": "main"}
            return self.device.create_compute_pipeline(layout=layout, compute=stage), bindings
        except wgpu.GPUError as error:
            raise CompileError(f"the shader compiler of {self.name} failed: {error.message}") from None


class _GpuExecutable(Executable):
    def __init__(self, gpu: Gpu, plan: Plan) -> None:
        super().__init__(gpu, plan)
        self._gpu = gpu
        shaders = {launch.kernel: emit(launch.kernel, gpu.shared_bytes) for launch in plan.launches}
        if gpu.is_software and any(shader.longest_loop > _SOFTWARE_LOOP_LIMIT for shader in shaders.values()):
            raise DeviceError(f'this attention is too long for the software adapter {gpu.name}; use device="cpu"')
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._pipelines = dict(
                zip(shaders, pool.map(lambda k: gpu.pipeline(shaders[k].code, len(k.slots)), shaders))
            )

        self._bind_groups, self._dispatches = [], []
        for launch in plan.launches:
            pipeline, layout = self._pipelines[launch.kernel]
            entries = [
                {
                    "binding": slot,
                    "resource": {"buffer": memory.buffer, "offset": offset, "size": -(-nbytes // 16) * 16},
                }
                for slot, (memory, offset, nbytes) in enumerate(map(self.locate, launch.slots))
            ]
            self._bind_groups.append(gpu.device.create_bind_group(layout=layout, entries=entries))
            self._dispatches.append(native.dispatch(pipeline, self._bind_groups[-1], shaders[launch.kernel].grid))

        ends = [
            max((r.offset + r.nbytes for r in plan.inputs if r.chunk == c), default=0) for c in range(len(self.chunks))
        ]
        self._staging = [np.zeros(end, np.uint8) for end in ends]
        self._inputs = self.input_arrays(self._staging)

    def upload(self, inputs: Sequence[np.ndarray]) -> None:
        super().upload(inputs)
        for memory, staged in zip(self.chunks, self._staging):
            if staged.size:
                memory.write(0, staged)

    def launch(self, launches: range) -> None:
        gpu = self._gpu
        gpu.submissions.append(native.submit(gpu.device, self._dispatches[launches.start : launches.stop]))
        if len(gpu.submissions) > _IN_FLIGHT:
            native.wait_for(gpu.device, gpu.submissions.popleft())
