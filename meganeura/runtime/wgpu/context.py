"""An opened adapter: its pipelines, its queue, its clock and its buffers."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any

import numpy as np
import wgpu

from ...codegen.wgsl.shader import with_prelude
from ...errors import CompileError, amount
from ..device import Memory
from . import native
from .arithmetic import sound_form
from .driver import explained, guarded, is_lost, is_software
from .native import Dispatch
from .queue import Queue
from .targets import submission_seconds

_WARMING_SECONDS = 0.03  # an idle GPU lowers its clocks severalfold


class Context:
    def __init__(self, device: Any, name: str, info: Mapping[str, Any]) -> None:
        self.device, self._name, self._is_software = device, name, is_software(info)
        self.queue = Queue(device, self._is_software, submission_seconds(info))
        form = sound_form(info, self._run_once)
        self.pipeline = lru_cache(maxsize=512)(lambda code, *counts: self._pipeline(with_prelude(code, form), *counts))

    def _pipeline(self, code: str, buffers: int, tables: int) -> tuple[Any, Any]:
        """A shader's pipeline, and the layout of its bindings."""
        types = ["storage"] * buffers + ["uniform"] * tables
        entries = [{"binding": i, "visibility": "COMPUTE", "buffer": {"type": type}} for i, type in enumerate(types)]
        try:
            bindings = self.device.create_bind_group_layout(entries=entries)
            layout = self.device.create_pipeline_layout(bind_group_layouts=[bindings])
            stage = {"module": native.trusted_shader(self.device, code), "entry_point": "main"}
            return self.device.create_compute_pipeline(layout=layout, compute=stage), bindings
        except wgpu.GPUError as error:
            if is_lost(error):
                raise
            raise CompileError(f"the shader compiler of {self._name} failed: {error.message}") from None

    def _run_once(self, code: str, words: np.ndarray) -> np.ndarray:
        """One workgroup of a shader, on a buffer with those contents. Gives the buffer's bytes."""
        (pipeline, layout), memory = self._pipeline(code, 1, 0), GpuMemory(self, words.nbytes)
        group = self.device.create_bind_group(
            layout=layout, entries=[{"binding": 0, "resource": {"buffer": memory.buffer}}]
        )
        memory.write(0, words)
        self.queue.run([Dispatch((), pipeline, group, (1, 1))])
        return memory.read(0, words.nbytes)

    @guarded
    def seconds(self, dispatches: Sequence[Dispatch], most_queued: int) -> list[float]:
        """Each dispatch gets a pass of its own between two timestamps. That adds about 2 µs on an H100."""
        device, count, submissions = self.device, 2 * len(dispatches), self.queue.submissions(dispatches)
        stamps = device.create_query_set(type="timestamp", count=count)
        results = device.create_buffer(size=8 * count, usage="QUERY_RESOLVE|COPY_SRC")
        encoders, starts = [device.create_command_encoder() for _ in submissions], iter(range(0, count, 2))
        for encoder, (*timed, tally) in zip(encoders, submissions):
            for dispatch, i in zip(timed, starts):
                ends = {"query_set": stamps, "beginning_of_pass_write_index": i, "end_of_pass_write_index": i + 1}
                _add_pass(encoder, dispatch, ends)
            _add_pass(encoder, tally)
        encoders[-1].resolve_query_set(stamps, 0, count, results, 0)
        recorded, warming = list(map(native.finished, encoders)), cycle(map(native.handles, submissions))
        warm = time.perf_counter() + _WARMING_SECONDS
        while time.perf_counter() < warm and not self._is_software:
            self.queue.submit(native.record(device, next(warming)), most_queued)
        for commands in recorded:
            self.queue.submit(commands, most_queued)
        ticks = self.queue.read([(results, 0, 8 * count)]).view(np.int64)
        return list(((ticks[1::2] - ticks[::2]) * native.seconds_a_tick(device)).tolist())


def _add_pass(encoder: Any, dispatch: Dispatch, timestamps: Any = None) -> None:
    compute = encoder.begin_compute_pass(timestamp_writes=timestamps)
    compute.set_pipeline(dispatch.pipeline)
    compute.set_bind_group(0, dispatch.bind_group)
    compute.dispatch_workgroups(*dispatch.grid)
    compute.end()


class GpuMemory(Memory):
    def __init__(self, context: Context, nbytes: int) -> None:
        self._context, self.nbytes = context, nbytes
        try:
            self.buffer = context.device.create_buffer(size=nbytes, usage="STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUError as error:
            what = f"the GPU cannot allocate {amount(nbytes)} more (use a smaller batch, or set memory_limit)"
            raise explained(error, what) from None

    @guarded
    def read(self, offset: int, nbytes: int) -> np.ndarray:
        return self._context.queue.read([(self.buffer, offset, nbytes)])

    @guarded
    def write(self, offset: int, data: np.ndarray) -> None:
        native.write(self._context.device, self.buffer, offset, data)
