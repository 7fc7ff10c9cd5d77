"""Runs a plan on a GPU: binds its shaders, uploads its inputs, submits and times it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ...codegen.wgsl.shader import Shader, ShaderLaunch, shader, slices, split
from ...errors import DeviceError
from ...process import undivided, usable_threads
from ...schedule import Plan, Region
from ..device import CodeLaunch, Device, Launcher, Memory, Timer
from .commands import Commands
from .context import Context
from .driver import guarded
from .native import Dispatch
from .queue import cut

# Calls queued ahead of the device: enough to hide the way there and back, few enough to bound the uploads' memory.
_MOST_CALLS, _MOST_QUEUED_BYTES = 32, 2**26
_MOST_SUBMISSIONS = 192  # queued, where a call has several
_MOST_AHEAD = 16  # calls that are recorded at once
_OWN_UPLOAD = 2**15  # bytes from which an input is not worth copying beside the others first
_MOST_TIMED = 512  # passes that are recorded before any is submitted. They share Metal's 1,364 with the stocks


class _Built(NamedTuple):
    """A dispatch that lacks only its working memory. Its shader names a chunk of that by number."""

    launches: Sequence[int]
    shader: Shader
    pipeline: Any
    layout: Any
    table: tuple[Any, int, int] | None  # the buffer, offset and length
    seconds: float  # as predicted


class GpuLauncher(Launcher):
    def __init__(self, device: Device[Any], context: Context, plan: Plan[CodeLaunch]) -> None:
        super().__init__(device, plan)
        self._context = context
        self._built = self._build(plan.packs)
        self._commands: dict[range, list[Commands]] = {}
        self.dispatches = sum(len(pack) * count for pack, count in zip(self._built, plan.repeats()))

        self._stage_inputs()
        queued = sum(tensor.region.nbytes for tensor in plan.inputs.values()) + 2**12 * self.dispatches
        self._most_calls = max(3, min(_MOST_CALLS, _MOST_QUEUED_BYTES // queued))

    def _stage_inputs(self) -> None:
        """Small inputs that lie side by side go up together."""
        self._staged: dict[int, np.ndarray] = {}
        self._batches: list[tuple[int, int, np.ndarray]] = []
        regions = {i: tensor.region for i, tensor in self.plan.inputs.items()}
        for (chunk, small), group in groupby(regions, lambda i: (regions[i].chunk, regions[i].nbytes < _OWN_UPLOAD)):
            if small:
                numbers = list(group)
                start, last = regions[numbers[0]].offset, regions[numbers[-1]]
                staging = np.zeros(last.offset + last.nbytes - start, np.uint8)
                self._batches.append((chunk, start, staging))
                self._staged |= {i: self.plan.inputs[i].within(staging, start) for i in numbers}

    def _build(self, packs: Sequence[range]) -> list[list[_Built]]:
        context, target = self._context, self.device.target

        def located(number: int) -> ShaderLaunch:
            code, slots = self.plan.launches[number]
            return ShaderLaunch(number, code, [x if isinstance(x, Region) else self.locate(x) for x in slots])

        shaders = [list(self._shaders(list(map(located, pack)))) for pack in packs]
        flat = [x for pack in shaders for _, x, _ in pack]
        layouts = {x.code: (len(x.buffers), int(bool(x.table))) for x in flat}
        with ThreadPoolExecutor(usable_threads()) as pool:
            pipelines = dict(zip(layouts, pool.map(lambda code: context.pipeline(code, *layouts[code]), layouts)))

        # All the tables lie in one buffer.
        words, starts, unit = list[int](), {}, target.alignment // 4
        for entries in dict.fromkeys(tuple(x.table) for x in flat):
            starts[entries] = 4 * len(words)
            words += [*entries, *[0] * (-len(entries) % unit)]
        tables = words and context.device.create_buffer_with_data(data=np.array(words, np.int32), usage="UNIFORM")

        def built(launches: list[int], x: Shader, seconds: float) -> _Built:
            table = (tables, starts[tuple(x.table)], 4 * len(x.table)) if x.table else None
            pipeline, layout = pipelines[x.code]
            return _Built(launches, x, pipeline, layout, table, seconds)

        return [[built(*each) for each in pack] for pack in shaders]

    def _shaders(self, pack: Sequence[ShaderLaunch]) -> Iterator[tuple[list[int], Shader, float]]:
        """The launches, shader and predicted time of each dispatch. One that would fill a submission is cut too."""
        target, most = self.device.target, self._context.queue.most_seconds
        for run in cut(pack, lambda x: x.kernel.seconds, most):
            for part in split(run, target):
                seconds = sum(x.kernel.seconds for x in part)
                # With too few workgroups to fill the device, a slice would take as long as the whole.
                count = min(math.ceil(seconds / most), part[0].kernel.groups // (2 * target.cores))
                shaders = slices(part[0], count) if len(part) == 1 and count > 1 else [shader(part)]
                yield from (([x.number for x in part], each, seconds / len(shaders)) for each in shaders)

    def _dispatch(self, built: _Built) -> Dispatch:
        ranges = []
        for memory, offset, size in built.shader.buffers:
            buffer = (self.chunks[memory] if isinstance(memory, int) else memory).buffer
            ranges.append((buffer, offset, size))
        entries = [
            {"binding": i, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for i, (buffer, offset, size) in enumerate([*ranges, built.table] if built.table else ranges)
        ]
        group = self._context.device.create_bind_group(layout=built.layout, entries=entries)
        return Dispatch(built.launches, built.pipeline, group, built.shader.grid, built.seconds)

    @guarded
    def bind(self, chunks: Sequence[Memory]) -> None:
        self.chunks, self._commands = chunks, {}
        self._bound = [list(map(self._dispatch, pack)) for pack in self._built]

    def unbind(self) -> None:
        self.chunks, self._commands, self._bound = (), {}, []

    def upload(self, inputs: Sequence[np.ndarray]) -> None:
        for i, tensor in self.plan.inputs.items():
            if i in self._staged:
                self._staged[i][...] = inputs[i]
            else:
                chunk, offset, _ = tensor.region
                self.chunks[chunk].write(offset, np.ascontiguousarray(inputs[i], tensor.dtype.storage))
        for chunk, offset, staging in self._batches:
            self.chunks[chunk].write(offset, staging)
        if not self.plan.inputs:
            guarded(self._context.queue.check)()  # as any upload does

    @guarded
    def launch(self, packs: range) -> None:
        queue = self._context.queue
        if packs not in self._commands:
            order = (pack for stretch, count in self.plan.runs(packs) for pack in [*stretch] * count)
            submissions = queue.submissions(x for pack in order for x in self._bound[pack])
            ahead = _MOST_AHEAD if len(submissions) == 1 else 1
            self._commands[packs] = [Commands(self._context.device, x, ahead) for x in submissions]
        if len(parts := self._commands[packs]) == 1:
            queue.submit(parts[0](), self._most_calls)
        else:
            with undivided:  # or Ctrl-C would leave half of the variables updated
                for part in parts:
                    queue.submit(part(), min(_MOST_SUBMISSIONS, self._most_calls * len(parts)))

    @guarded
    def timer(self, packs: Sequence[range]) -> Timer:
        if "timestamp-query" not in self._context.device.features:
            raise DeviceError(f"{self.device.name} has no timestamp queries, which timing kernels needs")
        dispatches = [self._dispatch(built) for pack in self._build(packs) for built in pack]
        batches = [dispatches[i : i + _MOST_TIMED] for i in range(0, len(dispatches), _MOST_TIMED)]

        def timings() -> list[tuple[Sequence[int], float]]:
            times = (x for batch in batches for x in self._context.seconds(batch, self._most_calls))
            sliced = groupby(zip(dispatches, times), lambda pair: pair[0].launches)
            return [(launches, sum(seconds for _, seconds in each)) for launches, each in sliced]

        return timings
