"""The only use of wgpu's private handles, for what its Python interface does too slowly or not at all.

Recording a dispatch through the handles takes a third of the time. pyproject.toml pins the versions that this is
tested with.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

Dispatch = tuple[Any, Any, int, int]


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


def dispatch(pipeline: Any, bind_group: Any, grid: tuple[int, int]) -> Dispatch:
    """What `submit` needs of one dispatch. The caller keeps the pipeline and the bind group alive."""
    return pipeline._internal, bind_group._internal, *grid


def submit(device: Any, dispatches: Sequence[Dispatch]) -> int:
    """Records and submits the dispatches, and gives the submission's number. Errors surface at the end of the pass."""
    checked, null = _api.libf, ffi.NULL
    set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    launch = lib.wgpuComputePassEncoderDispatchWorkgroups
    encoder = checked.wgpuDeviceCreateCommandEncoder(device._internal, null)
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, null)
    commands = null
    try:
        for pipeline, bind_group, x, y in dispatches:
            set_pipeline(compute, pipeline)
            set_group(compute, 0, bind_group, 0, null)
            launch(compute, x, y, 1)
        checked.wgpuComputePassEncoderEnd(compute)
        commands = checked.wgpuCommandEncoderFinish(encoder, null)
        return checked.wgpuQueueSubmitForIndex(device.queue._internal, 1, [commands])
    finally:
        if commands != null:
            lib.wgpuCommandBufferRelease(commands)
        lib.wgpuComputePassEncoderRelease(compute)
        lib.wgpuCommandEncoderRelease(encoder)


def write(device: Any, buffer: Any, offset: int, data: Any) -> None:
    """`data` is a contiguous array."""
    _api.libf.wgpuQueueWriteBuffer(device.queue._internal, buffer._internal, offset, ffi.from_buffer(data), data.nbytes)


def seconds_a_tick(device: Any) -> float:
    """Of the device's timestamps."""
    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) * 1e-9


def wait_for(device: Any, submission: int) -> None:
    _api.libf.wgpuDevicePoll(device._internal, True, [submission])
