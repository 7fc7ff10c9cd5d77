"""An opened adapter: its pipelines, its queue, its clock and its buffers."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import wgpu

from ...codegen.wgsl.shader import with_prelude
from ...errors import CompileError
from ..device import Memory
from . import native
from .driver import explained, guarded, is_lost
from .native import Dispatch

_WARMING_SECONDS = 0.03  # an idle GPU lowers its clocks severalfold


class Context:
    def __init__(self, device: Any, name: str, is_software: bool) -> None:
        self.device, self._name, self._is_software = device, name, is_software
        self.reader = native.Reader(device)
        self.pipeline = lru_cache(maxsize=512)(self._pipeline)
        self._submissions: deque[int] = deque()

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
            if is_lost(error):
                raise
            raise CompileError(f"the shader compiler of {self._name} failed: {error.message}") from None

    def submit(self, commands: Any, most_queued: int) -> None:
        queued = self._submissions
        queued.append(native.submit(self.device, commands))
        if len(queued) > most_queued:
            done = [queued.popleft() for _ in range(len(queued) - (most_queued + 1) // 2)]
            native.wait_for(self.device, done[-1])

    def wait(self) -> None:
        if self._submissions:
            native.wait_for(self.device, self._submissions[-1])

    @guarded
    def seconds(self, dispatches: Sequence[Dispatch], most_queued: int) -> list[float]:
        """Each dispatch gets a pass of its own between two timestamps. That adds about 2 µs on an H100."""
        device, count = self.device, 2 * len(dispatches)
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
        while time.perf_counter() < warm and not self._is_software:
            self.submit(native.record(device, native.handles(dispatches)), most_queued)
        device.queue.submit([commands])
        ticks = self.reader([(results, 0, 8 * count)]).view(np.int64)
        return list(((ticks[1::2] - ticks[::2]) * native.seconds_a_tick(device)).tolist())


class GpuMemory(Memory):
    def __init__(self, context: Context, nbytes: int) -> None:
        self._context, self.nbytes = context, nbytes
        try:
            self.buffer = context.device.create_buffer(size=nbytes, usage="STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUError as error:
            what = f"the GPU cannot allocate {nbytes:,} more bytes (use a smaller batch, or set memory_limit)"
            raise explained(error, what) from None

    @guarded
    def read(self, offset: int, nbytes: int) -> np.ndarray:
        return self._context.reader([(self.buffer, offset, nbytes)])

    @guarded
    def write(self, offset: int, data: np.ndarray) -> None:
        native.write(self._context.device, self.buffer, offset, data)
