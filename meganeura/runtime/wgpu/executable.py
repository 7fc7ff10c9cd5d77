"""Runs a plan on a GPU: binds its shaders, uploads its inputs, submits and times it."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...codegen.wgsl.shader import Shader, Use, shader, split
from ...errors import DeviceError
from ...ir.types import DTYPES
from ...schedule import Region
from ..device import Executable, Memory, Timer
from ..image import Side
from . import native
from .commands import Commands, Dispatch
from .driver import guarded

if TYPE_CHECKING:
    from .backend import Gpu

# Calls queued ahead of the device: enough to hide the way there and back, few enough to bound the uploads' memory.
_MOST_CALLS, _MOST_QUEUED_BYTES = 32, 2**26
_OWN_UPLOAD = 2**15  # bytes from which an input is not worth copying beside the others first
_MOST_TIMED = 2048  # dispatches for one set of timestamps
_WARMING_SECONDS = 0.03  # an idle GPU lowers its clocks severalfold
_NOTHING = np.empty(0, np.uint8)


class _Built(NamedTuple):
    """A dispatch that lacks only its working memory. Its shader names a chunk of that by number."""

    calls: Sequence[int]
    shader: Shader
    pipeline: Any
    layout: Any
    table: tuple[Any, int, int] | None  # the buffer, offset and length


class GpuExecutable(Executable):
    def __init__(self, gpu: Gpu, side: Side) -> None:
        super().__init__(gpu, side)
        self._gpu = gpu
        if any(map(gpu.cuts_short, side.codes)):
            raise DeviceError(f'this attention is too long for the software adapter {gpu.name}; use device="cpu"')
        self._built = self._build(side.packs)
        self._commands: dict[range, Commands] = {}
        self.dispatches = sum(map(len, self._built))

        self._stage_inputs()
        queued = sum(port.region.nbytes for port in side.inputs.values()) + 2**12 * self.dispatches
        self._most_calls = max(3, min(_MOST_CALLS, _MOST_QUEUED_BYTES // queued))

    def _stage_inputs(self) -> None:
        """Small inputs that lie side by side go up together."""
        self._rooms: dict[int, np.ndarray] = {}
        self._batches: list[tuple[int, int, np.ndarray]] = []
        ports = self.side.inputs
        for (chunk, small), numbers in groupby(
            ports, lambda i: (ports[i].region.chunk, ports[i].region.nbytes < _OWN_UPLOAD)
        ):
            if small:
                run = {i: ports[i] for i in numbers}
                start, last = run[min(run)].region.offset, run[max(run)].region
                staging = np.zeros(last.offset + last.nbytes - start, np.uint8)
                self._batches.append((chunk, start, staging))
                self._rooms |= {i: port.within(staging, start) for i, port in run.items()}

    def _build(self, packs: Sequence[range]) -> list[list[_Built]]:
        gpu, side = self._gpu, self.side

        def use(number: int) -> Use:
            code, slots = side.calls[number]
            return Use(number, side.codes[code], [x if isinstance(x, Region) else self.locate(x) for x in slots])

        shaders: list[list[tuple[list[int], Shader]]] = []
        for pack in packs:
            parts = split(list(map(use, pack)), gpu.target)
            shaders.append([([x.number for x in part], shader(part)) for part in parts])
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

        def built(calls: list[int], x: Shader) -> _Built:
            table = (tables, starts[calls[0]], 4 * len(x.table)) if x.table else None
            return _Built(calls, x, *pipelines[x.code], table)

        return [[built(*pair) for pair in pack] for pack in shaders]

    def _dispatch(self, built: _Built) -> Dispatch:
        ranges = []
        for memory, offset, size in built.shader.buffers:
            buffer = (self.chunks[memory] if isinstance(memory, int) else memory).buffer
            ranges.append((buffer, offset, size or buffer.size))
        entries = [
            {"binding": i, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for i, (buffer, offset, size) in enumerate([*ranges, built.table] if built.table else ranges)
        ]
        group = self._gpu.device.create_bind_group(layout=built.layout, entries=entries)
        return Dispatch(built.calls, built.pipeline, group, built.shader.grid)

    @guarded
    def bind(self, chunks: Sequence[Memory]) -> None:
        self.chunks, self._commands = chunks, {}
        self._bound = [list(map(self._dispatch, pack)) for pack in self._built]

    def unbind(self) -> None:
        self.chunks, self._commands, self._bound = (), {}, []

    def upload(self, inputs: Sequence[np.ndarray]) -> None:
        for i, port in self.side.inputs.items():
            if i in self._rooms:
                self._rooms[i][...] = inputs[i]
            else:
                chunk, offset, _ = port.region
                self.chunks[chunk].write(offset, np.ascontiguousarray(inputs[i], DTYPES[port.dtype].storage))
        for chunk, offset, staging in self._batches:
            self.chunks[chunk].write(offset, staging)
        if not self.side.inputs and self.chunks:
            self.chunks[0].write(0, _NOTHING)  # a write to a lost device raises, where a submit would abort

    @guarded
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
        dispatches = [self._dispatch(built) for pack in self._build(packs) for built in pack]
        batches = [dispatches[i : i + _MOST_TIMED] for i in range(0, len(dispatches), _MOST_TIMED)]
        return lambda: [timing for batch in batches for timing in zip((x.calls for x in batch), self._seconds(batch))]

    @guarded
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
        ticks = self._gpu.reader([(results, 0, 8 * count)]).view(np.int64)
        return list(((ticks[1::2] - ticks[::2]) * native.seconds_a_tick(device)).tolist())
