"""The only use of wgpu's private handles, for what its Python interface does too slowly or not at all.

Recording a dispatch through the handles takes a third of the time. Reading through them needs no second thread, and no
object with a finalizer in Python, which would swallow Ctrl-C. pyproject.toml pins the versions that this is tested
with.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ...process import lock

Handles = Sequence[tuple[Any, Any, int, int]]
Range = tuple[Any, int, int]  # a buffer, an offset and a length
_KEPT_BYTES = 2**20  # of the staging buffer that serves all small reads
_RECORDING = [
    "DeviceCreateCommandEncoder",
    "CommandEncoderBeginComputePass",
    *(f"ComputePassEncoder{name}" for name in ("SetPipeline", "SetBindGroup", "DispatchWorkgroups", "End")),
    "CommandEncoderFinish",
    "ComputePassEncoderRelease",
    "CommandEncoderRelease",
]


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


def handles(dispatches: Sequence[Dispatch]) -> Handles:
    """What recording needs of them. The caller keeps the dispatches alive."""
    return [(pipeline._internal, bind_group._internal, *grid) for _, pipeline, bind_group, grid in dispatches]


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


def submit(device: Any, commands: Any) -> int:
    """Gives the submission's number."""
    return int(_api.libf.wgpuQueueSubmitForIndex(device.queue._internal, 1, [commands]))


def write(device: Any, buffer: Any, offset: int, data: Any) -> None:
    """`data` is a contiguous array."""
    _api.libf.wgpuQueueWriteBuffer(device.queue._internal, buffer._internal, offset, ffi.from_buffer(data), data.nbytes)


def seconds_a_tick(device: Any) -> float:
    """Of the device's timestamps."""
    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) * 1e-9


def wait_for(device: Any, submission: int) -> None:
    _api.libf.wgpuDevicePoll(device._internal, True, [submission])


class Reader:
    """Brings bytes to the host through a staging buffer."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._spare: list[Any] = []  # taken out while in use, since an interrupted read may leave it mapped

    def __call__(self, ranges: Sequence[Range]) -> np.ndarray:
        """The ranges end to end, once the device has done all that was submitted."""
        with lock:
            return self._read(ranges)

    def _read(self, ranges: Sequence[Range]) -> np.ndarray:
        checked, total = _api.libf, sum(nbytes for *_, nbytes in ranges)
        staging = self._spare.pop() if self._spare and total <= _KEPT_BYTES else self._staging(max(total, _KEPT_BYTES))
        submission = submit(self._device, self._copying(ranges, staging))
        _outcomes.clear()
        checked.wgpuBufferMapAsync(staging, lib.WGPUMapMode_Read, 0, total, _ON_MAPPED[0])
        wait_for(self._device, submission)
        for interrupt in (x for x in _outcomes if isinstance(x, BaseException)):
            raise interrupt
        if lib.WGPUMapAsyncStatus_Success not in _outcomes:
            raise wgpu.GPUError("a buffer could not be read")
        data = np.frombuffer(ffi.buffer(lib.wgpuBufferGetMappedRange(staging, 0, total), total), np.uint8).copy()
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


# The statuses of mappings. Ctrl-C during the wait is raised inside the callback, from where it cannot reach the caller.
_outcomes: list[int | BaseException] = []
_mapped = ffi.callback(
    "WGPUBufferMapCallback",
    lambda status, *_: _outcomes.append(status),
    onerror=lambda _, error, __: _outcomes.append(error),
)
_ON_MAPPED = ffi.new(
    "WGPUBufferMapCallbackInfo *", {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": _mapped}
)
