"""The only use of wgpu's private handles, for what its Python interface does too slowly or not at all.

Recording a dispatch through the handles takes a third of the time. Reading through them needs no second thread, and no
object with a finalizer in Python, which would swallow Ctrl-C. pyproject.toml pins the versions that this is tested
with.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ...errors import CompileError
from ...resources import resource
from ..cpu import find_compiler
from .driver import LostError

Handles = Sequence[tuple[Any, Any, int, int]]
Range = tuple[Any, int, int]  # a buffer, an offset and a length
_KEPT_BYTES = 2**20 + 4  # of the staging buffer that serves all small reads
_RECORDING = [
    "DeviceCreateCommandEncoder",
    "CommandEncoderBeginComputePass",
    *(f"ComputePassEncoder{name}" for name in ("SetPipeline", "SetBindGroup", "DispatchWorkgroups", "End")),
    "CommandEncoderFinish",
    "ComputePassEncoderRelease",
    "CommandEncoderRelease",
]


@cache
def library() -> ctypes.CDLL | None:
    """Our own native code. A GPU program needs no C compiler, and only gains from one."""
    with contextlib.suppress(CompileError):
        if compiler := find_compiler():
            files = (resource("kernels") / "c" / name for name in ("recorder.c", "rescue.c"))
            built = compiler.library("".join(file.read_text(encoding="utf-8") for file in files))
            built.install(ctypes.c_void_p(int(ffi.cast("uintptr_t", lib.wgpuDevicePoll))))
            return built
    return None


@cache
def _survivable(name: str) -> Callable[..., int]:
    """One of wgpu's functions that panic on a lost device. Through kernels/c/rescue.c it gives -1 instead."""
    function = getattr(lib, name)
    parameters = ", ".join(parameter.cname for parameter in ffi.typeof(function).args)
    if built := library():
        address = ctypes.cast(built.attempt, ctypes.c_void_p).value
        return partial(ffi.cast(f"int64_t(*)(void *, {parameters})", address), function)
    return partial(ffi.cast(f"int64_t(*)({parameters})", function))


def give_up(device: Any, why: str = "its driver says so") -> LostError:
    """The error to raise. From now on wgpu itself refuses all work on the device."""
    lib.wgpuDeviceDestroy(device._internal)
    return LostError(why)


def open_device(adapter: Any, features: Sequence[str], limits: dict[str, int]) -> Any:
    """It is never released, because that waits without limit, and panics if it is lost."""
    # The request is answered at once. Polling all devices after it would panic on one that is lost.
    poll_all, _api.libf.wgpuInstanceProcessEvents = _api.libf.wgpuInstanceProcessEvents, lambda _: None
    try:
        device = adapter.request_device_sync(required_features=features, required_limits=limits)
    finally:
        _api.libf.wgpuInstanceProcessEvents = poll_all
    lib.wgpuDeviceAddRef(device._internal)
    return device


def trusted_shader(device: Any, code: str) -> Any:
    """A shader module without bounds checks and loop counters. Generated code clamps every index that is data."""
    text = code.encode()
    characters = ffi.new("char[]", text)
    source = ffi.new("WGPUShaderSourceWGSL *")
    source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    source.code.data, source.code.length = characters, len(text)
    descriptor = ffi.new("WGPUShaderModuleDescriptor *")
    descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", source)
    handle = _api.libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
    return _api.GPUShaderModule("", handle, device)


class Dispatch(NamedTuple):
    launches: Sequence[int]
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int]
    seconds: float = 0  # as predicted


def handles(dispatches: Sequence[Dispatch]) -> Handles:
    """What recording needs of them. The caller keeps the dispatches alive."""
    return [(x.pipeline._internal, x.bind_group._internal, *x.grid) for x in dispatches]


def record(device: Any, dispatches: Handles) -> Any:
    """A command buffer, which can be submitted once. Errors surface at the end of the pass."""
    checked, null = _api.libf, ffi.NULL
    set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    launch = lib.wgpuComputePassEncoderDispatchWorkgroups
    encoder = checked.wgpuDeviceCreateCommandEncoder(device._internal, null)
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, null)
    try:
        for pipeline, bind_group, x, y in dispatches:
            set_pipeline(compute, pipeline)
            set_group(compute, 0, bind_group, 0, null)
            launch(compute, x, y, 1)
        checked.wgpuComputePassEncoderEnd(compute)
        return ffi.gc(checked.wgpuCommandEncoderFinish(encoder, null), lib.wgpuCommandBufferRelease)
    finally:
        lib.wgpuComputePassEncoderRelease(compute)
        lib.wgpuCommandEncoderRelease(encoder)


def recorder(library: ctypes.CDLL, device: Any, dispatches: Handles) -> Callable[[int], list[Any]]:
    """Like `record`, for any number of copies, through kernels/c/recorder.c. It reports no errors."""

    def addresses(values: Iterable[Any]) -> np.ndarray:
        return np.array([int(ffi.cast("uintptr_t", x)) for x in values], np.uintp)

    functions = addresses(getattr(lib, f"wgpu{name}") for name in _RECORDING)
    table, [handle] = addresses(x for dispatch in dispatches for x in dispatch), addresses([device._internal]).tolist()
    library.record.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_void_p, ctypes.c_int]

    def copies(count: int) -> list[Any]:
        buffers = np.zeros(count, np.uintp)
        library.record(functions.ctypes.data, handle, table.ctypes.data, len(dispatches), buffers.ctypes.data, count)
        return [ffi.gc(ffi.cast("WGPUCommandBuffer", x), lib.wgpuCommandBufferRelease) for x in buffers.tolist()]

    return copies


def finished(encoder: Any) -> Any:
    """The command buffer of one of wgpu's Python encoders, as `record` gives it."""
    return ffi.gc(_api.libf.wgpuCommandEncoderFinish(encoder._internal, ffi.NULL), lib.wgpuCommandBufferRelease)


def submit(device: Any, commands: Any) -> None:
    if _survivable("wgpuQueueSubmitForIndex")(device.queue._internal, 1, [commands]) == -1:
        raise give_up(device)


def write(device: Any, buffer: Any, offset: int, data: Any) -> None:
    """`data` is a contiguous array."""
    _api.libf.wgpuQueueWriteBuffer(device.queue._internal, buffer._internal, offset, ffi.from_buffer(data), data.nbytes)


def seconds_a_tick(device: Any) -> float:
    """Of the device's timestamps."""
    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) * 1e-9


def is_idle(device: Any) -> bool:
    """It does not wait. It calls back for whatever is done."""
    if (idle := _survivable("wgpuDevicePoll")(device._internal, False, ffi.NULL)) == -1:
        raise give_up(device)
    return bool(idle & 1)


class _Statuses(list[int]):
    """Those that wgpu has called back with. The callback runs no Python code, in which Ctrl-C would be lost."""

    def __init__(self, kind: str) -> None:
        self._callback = ffi.callback("void(uint32_t)", self.append)
        fields = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": ffi.cast(kind, self._callback)}
        self.info = ffi.new(f"{kind}Info *", fields)


class Fence:
    """A place in the queue. A poll or a submit finds that the device has passed it."""

    def __init__(self, device: Any) -> None:
        self._queue, self.passed = device.queue._internal, _Statuses("WGPUQueueWorkDoneCallback")
        self.place()

    def place(self) -> None:
        """After all that has been submitted."""
        self.passed.clear()
        lib.wgpuQueueOnSubmittedWorkDone(self._queue, self.passed.info[0])


_MAPPINGS = _Statuses("WGPUBufferMapCallback")


class Reader:
    """Brings bytes to the host through a staging buffer."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._spare: list[Any] = []  # taken out while in use, since an interrupted read may leave it mapped

    def __call__(self, ranges: Sequence[Range], wait: Callable[[], None]) -> np.ndarray:
        """The ranges end to end. `wait` must poll until the device is idle."""
        checked, total = _api.libf, sum(nbytes for *_, nbytes in ranges)
        staging = self._spare.pop() if self._spare and total <= _KEPT_BYTES else self._staging(max(total, _KEPT_BYTES))
        submit(self._device, self._copying(ranges, staging))
        _MAPPINGS.clear()
        checked.wgpuBufferMapAsync(staging, lib.WGPUMapMode_Read, 0, total, _MAPPINGS.info[0])
        wait()
        mapped = lib.WGPUMapAsyncStatus_Success in _MAPPINGS
        if not mapped or (address := _survivable("wgpuBufferGetMappedRange")(staging, 0, total)) == -1:
            raise give_up(self._device, "a buffer could not be read")
        data = np.frombuffer(ffi.buffer(ffi.cast("char *", address), total), np.uint8).copy()
        checked.wgpuBufferUnmap(staging)
        if total <= _KEPT_BYTES:
            self._spare.append(staging)
        return data

    def _staging(self, nbytes: int) -> Any:
        usage = wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ
        descriptor = ffi.new("WGPUBufferDescriptor *", {"size": nbytes, "usage": usage})
        return ffi.gc(_api.libf.wgpuDeviceCreateBuffer(self._device._internal, descriptor), lib.wgpuBufferRelease)

    def _copying(self, ranges: Sequence[Range], staging: Any) -> Any:
        checked, start = _api.libf, 0
        encoder = checked.wgpuDeviceCreateCommandEncoder(self._device._internal, ffi.NULL)
        try:
            for buffer, offset, nbytes in ranges:
                checked.wgpuCommandEncoderCopyBufferToBuffer(encoder, buffer._internal, offset, staging, start, nbytes)
                start += nbytes
            return ffi.gc(checked.wgpuCommandEncoderFinish(encoder, ffi.NULL), lib.wgpuCommandBufferRelease)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
