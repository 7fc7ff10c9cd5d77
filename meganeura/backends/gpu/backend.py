"""Runs a plan on a GPU."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, wraps
from itertools import accumulate, groupby
from typing import Any, ParamSpec, TypeVar

import numpy as np
import wgpu

from ...errors import CompileError, DeviceError
from ...ir import Target
from ...ir.kernel import Kernel
from ...ir.types import STORAGE
from ...process import Unforkable, physical_bytes
from ..device import Device, Executable, Memory, Timer
from ..image import Side
from . import native
from .commands import Commands, Dispatch
from .emit import WgslKernel, emit
from .shader import Shader, Use, shader, split, with_prelude

# The limits that the kernels can use more of, at the values that WebGPU guarantees.
DEFAULT_LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-buffer-binding-size": 2**27,
    "max-buffer-size": 2**28,
    "max-compute-workgroup-storage-size": 2**14,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
}
# Calls queued ahead of the device: enough to hide the way there and back, few enough to bound the uploads' memory.
_MOST_CALLS, _MOST_QUEUED_BYTES = 32, 2**26
_OWN_UPLOAD = 2**15  # bytes from which an input is not worth copying beside the others first
_SOFTWARE_LOOP_LIMIT = 60000  # Mesa's software adapter silently ends a thread's loops soon after this
_MOST_TIMED = 2048  # dispatches for one set of timestamps
_WARMING_SECONDS = 0.03  # an idle GPU lowers its clocks severalfold
_KINDS = ["DiscreteGPU", "IntegratedGPU", "Unknown", "CPU"]

_DRIVER = Unforkable("the GPU", DeviceError)
P = ParamSpec("P")
T = TypeVar("T")


def _guarded(function: Callable[P, T]) -> Callable[P, T]:
    """For what calls the driver."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        _DRIVER.use()
        try:
            return function(*args, **kwargs)
        except wgpu.GPUError as error:
            raise _explained(error, "the GPU failed") from None

    return guarded


def _explained(error: Any, what: str) -> DeviceError:
    cause = " ".join(error.message.rpartition("Caused by:")[2].split())
    if "is lost" in cause:
        return DeviceError("the GPU has been lost, and with it the values that it held; restart and resume the run")
    return DeviceError(f"{what}: {cause}")


@cache
@_guarded
def adapters() -> list[Any]:
    """The best first."""
    # Mesa looks for a Wayland display, and without this variable prints errors that are none.
    unset = "XDG_RUNTIME_DIR" not in os.environ
    os.environ.setdefault("XDG_RUNTIME_DIR", os.devnull)
    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    finally:
        if unset:
            del os.environ["XDG_RUNTIME_DIR"]
    # OpenGL is left out: its adapters repeat the others', with fewer abilities.
    usable = [a for a in found if not a.info["backend_type"].startswith("OpenGL")]
    return sorted(usable, key=lambda a: _KINDS.index(a.info["adapter_type"]))


def _equals() -> list[Any]:
    """The best adapter, and the other cards of its kind."""
    kinds = [(a.info["adapter_type"], a.info["backend_type"]) for a in adapters()]
    return [a for a, kind in zip(adapters(), kinds) if kind == kinds[0]]


def has_hardware() -> bool:
    return any(a.info["adapter_type"] != "CPU" for a in adapters())


def shared_gpu(number: int = 0) -> Gpu:
    """The process's one device on an adapter. The numbers go round the best adapters."""
    return _opened(number % max(1, len(_equals())))


@cache
def _opened(number: int) -> Gpu:
    return Gpu(number=number)


class GpuMemory(Memory):
    def __init__(self, device: Any, nbytes: int) -> None:
        self._device = device
        try:
            self.buffer = device.create_buffer(size=nbytes, usage="STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUError as error:
            what = f"the GPU cannot allocate {nbytes:,} more bytes (use a smaller batch, or set memory_limit)"
            raise _explained(error, what) from None

    @_guarded
    def read(self, offset: int, nbytes: int) -> np.ndarray:
        return np.frombuffer(self._device.queue.read_buffer(self.buffer, offset, nbytes), np.uint8)

    @_guarded
    def write(self, offset: int, data: np.ndarray) -> None:
        native.write(self._device, self.buffer, offset, data)


class Gpu(Device[GpuMemory]):
    """One of the best adapters, with all that it offers or with the given `limits`."""

    Code = WgslKernel

    @_guarded
    def __init__(self, limits: dict[str, int] | None = None, number: int = 0) -> None:
        if not adapters():
            raise DeviceError(
                "no GPU adapter was found. Install the Vulkan, Metal or Direct3D 12 driver of your GPU (on Debian, "
                'mesa-vulkan-drivers also has a software one), or use device="cpu"'
            )
        adapter = _equals()[number]
        features = [] if limits else sorted({"timestamp-query"} & adapter.features)
        limits = limits or {name: adapter.limits[name] for name in DEFAULT_LIMITS}
        self.device = adapter.request_device_sync(required_features=features, required_limits=limits)
        self.name = f"gpu ({adapter.info['device']})"
        self.is_software = adapter.info["adapter_type"] == "CPU"
        self.capacity = math.inf if adapter.info["adapter_type"] == "DiscreteGPU" else physical_bytes()
        self.shared_bytes = limits["max-compute-workgroup-storage-size"]
        self.target = Target(
            launch_seconds=2.8e-6,
            bytes_per_second=2.6e12,
            ops_per_second=2e13,
            matmul_flops=4.2e13,
            small_seconds=3e-5,
            max_buffers=min(30, limits["max-storage-buffers-per-shader-stage"]),
            max_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]) // 256 * 256,
            alignment=256,
            parallel_results=2**22,
        )
        self.identity = repr((self.name, self.target, self.shared_bytes))
        self.submissions: deque[int] = deque()
        self.pipeline = lru_cache(maxsize=512)(self._pipeline)

    def allocate(self, nbytes: int) -> GpuMemory:
        return GpuMemory(self.device, nbytes)

    def emit(self, kernel: Kernel, variant: int = 0) -> Any:
        code = emit(kernel, self.shared_bytes, variant)
        return self.emit(kernel) if variant and code and self.cuts_short(code) else code

    def cuts_short(self, code: WgslKernel) -> bool:
        return self.is_software and code.longest_loop > _SOFTWARE_LOOP_LIMIT

    def source(self, code: WgslKernel, name: str) -> str:
        return shader([Use(0, code, [(None, 0, 0)] * len(code.types))]).code

    @_guarded
    def load(self, side: Side, beside: Sequence[Executable] = ()) -> Executable:
        return _GpuExecutable(self, side, beside)

    @_guarded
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

    def _pipeline(self, code: str, buffers: int, tables: int) -> tuple[Any, Any]:
        """A shader's pipeline, and the layout of its bindings."""
        types = ["storage"] * buffers + ["uniform"] * tables
        entries = [{"binding": i, "visibility": "COMPUTE", "buffer": {"type": type}} for i, type in enumerate(types)]
        try:
            bindings = self.device.create_bind_group_layout(entries=entries)
            layout = self.device.create_pipeline_layout(bind_group_layouts=[bindings])
            stage = {"module": native.trusted_shader(self.device, with_prelude(code)), "entry_point": "main"}
            return self.device.create_compute_pipeline(layout=layout, compute=stage), bindings
        except wgpu.GPUError as error:
            raise CompileError(f"the shader compiler of {self.name} failed: {error.message}") from None


class _GpuExecutable(Executable):
    def __init__(self, gpu: Gpu, side: Side, beside: Sequence[Executable]) -> None:
        super().__init__(gpu, side, beside)
        self._gpu = gpu
        if any(map(gpu.cuts_short, side.codes)):
            raise DeviceError(f'this attention is too long for the software adapter {gpu.name}; use device="cpu"')
        self._bound = self._bind(side.packs)
        self._commands: dict[range, Commands] = {}
        self.dispatches = sum(map(len, self._bound))

        self._stage_inputs()
        queued = sum(port.region.nbytes for port in side.inputs) + 2**12 * self.dispatches
        self._most_calls = max(3, min(_MOST_CALLS, _MOST_QUEUED_BYTES // queued))

    def _stage_inputs(self) -> None:
        """Small inputs that lie side by side go up together."""
        self._rooms: dict[int, np.ndarray] = {}
        self._batches: list[tuple[Memory, int, np.ndarray]] = []
        ports = self.side.inputs
        for (chunk, small), numbers in groupby(
            range(len(ports)), lambda i: (ports[i].region.chunk, ports[i].region.nbytes < _OWN_UPLOAD)
        ):
            if small:
                run = {i: ports[i] for i in numbers}
                start, last = run[min(run)].region.offset, run[max(run)].region
                staging = np.zeros(last.offset + last.nbytes - start, np.uint8)
                self._batches.append((self.chunks[chunk], start, staging))
                self._rooms |= {i: port.within(staging, start) for i, port in run.items()}

    def _bind(self, packs: Sequence[range]) -> list[list[Dispatch]]:
        gpu, side = self._gpu, self.side
        shaders: list[list[tuple[list[int], Shader]]] = []
        for pack in packs:
            uses = [Use(i, side.codes[side.calls[i].code], list(map(self.locate, side.calls[i].slots))) for i in pack]
            parts = split(uses, gpu.target.max_buffers, gpu.shared_bytes)
            shaders.append([([use.number for use in part], shader(part)) for part in parts])
        flat = [pair for pack in shaders for pair in pack]
        layouts = {x.code: (len(x.buffers), int(bool(x.table))) for _, x in flat}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            pipelines = dict(zip(layouts, pool.map(lambda code: gpu.pipeline(code, *layouts[code]), layouts)))

        # All the tables lie in one buffer.
        words, starts, unit = list[int](), {}, gpu.target.alignment // 4
        for calls, x in flat:
            starts[calls[0]] = 4 * len(words)
            words += [*x.table, *[0] * (-len(x.table) % unit)]
        tables = words and gpu.device.create_buffer_with_data(data=np.array(words, np.int32), usage="UNIFORM")

        def bound(calls: list[int], x: Shader) -> Dispatch:
            pipeline, layout = pipelines[x.code]
            ranges = [(memory.buffer, offset, size or memory.buffer.size) for memory, offset, size in x.buffers]
            ranges += [(tables, starts[calls[0]], 4 * len(x.table))] * bool(x.table)
            entries = [
                {"binding": i, "resource": {"buffer": buffer, "offset": offset, "size": size}}
                for i, (buffer, offset, size) in enumerate(ranges)
            ]
            return Dispatch(calls, pipeline, gpu.device.create_bind_group(layout=layout, entries=entries), x.grid)

        return [[bound(*pair) for pair in pack] for pack in shaders]

    def upload(self, inputs: Sequence[np.ndarray]) -> None:
        for i, array in enumerate(inputs):
            if i in self._rooms:
                self._rooms[i][...] = array
            else:
                (chunk, offset, _), _, dtype = self.side.inputs[i]
                self.chunks[chunk].write(offset, np.ascontiguousarray(array, STORAGE[dtype]))
        for memory, offset, staging in self._batches:
            memory.write(offset, staging)

    @_guarded
    def launch(self, packs: range) -> None:
        if packs not in self._commands:
            self._commands[packs] = Commands(self._gpu.device, [x for pack in packs for x in self._bound[pack]])
        self._submit(self._commands[packs]())

    def _submit(self, commands: Any) -> None:
        gpu = self._gpu
        gpu.submissions.append(native.submit(gpu.device, commands))
        if len(gpu.submissions) > self._most_calls:
            done = [gpu.submissions.popleft() for _ in range(len(gpu.submissions) - (self._most_calls + 1) // 2)]
            native.wait_for(gpu.device, done[-1])

    def timer(self, packs: Sequence[range]) -> Timer:
        if "timestamp-query" not in self._gpu.device.features:
            raise DeviceError(f"{self._gpu.name} has no timestamp queries, which timing kernels needs")
        dispatches = [dispatch for pack in self._bind(packs) for dispatch in pack]
        batches = [dispatches[i : i + _MOST_TIMED] for i in range(0, len(dispatches), _MOST_TIMED)]
        return lambda: [timing for batch in batches for timing in zip((x.calls for x in batch), self._seconds(batch))]

    @_guarded
    def _seconds(self, dispatches: Sequence[Dispatch]) -> list[float]:
        """Each dispatch gets a pass of its own between two timestamps. That adds about 2 µs on an H100."""
        device, count = self._gpu.device, 2 * len(dispatches)
        stamps, encoder = device.create_query_set(type="timestamp", count=count), device.create_command_encoder()
        for i, (_, pipeline, bind_group, grid) in enumerate(dispatches):
            ends = {"query_set": stamps, "beginning_of_pass_write_index": 2 * i, "end_of_pass_write_index": 2 * i + 1}
            compute = encoder.begin_compute_pass(timestamp_writes=ends)
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bind_group)
            compute.dispatch_workgroups(*grid)
            compute.end()
        results = device.create_buffer(size=8 * count, usage="QUERY_RESOLVE|COPY_SRC")
        encoder.resolve_query_set(stamps, 0, count, results, 0)
        commands, warm = encoder.finish(), time.perf_counter() + _WARMING_SECONDS
        while time.perf_counter() < warm and not self._gpu.is_software:
            self._submit(native.record(device, [native.dispatch(*dispatch[1:]) for dispatch in dispatches]))
        device.queue.submit([commands])
        ticks = np.frombuffer(device.queue.read_buffer(results), np.int64)
        return list(((ticks[1::2] - ticks[::2]) * native.seconds_a_tick(device)).tolist())
