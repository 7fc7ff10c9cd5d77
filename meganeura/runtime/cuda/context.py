"""An opened card: its memory, its kernels, its streams and its graphs. Nothing else calls the driver for those."""

from __future__ import annotations

import ctypes
import gc
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...codegen.triton.emit import TritonKernel
from ...codegen.triton.writer import Descriptor
from ...errors import CompileError, DeviceError, amount
from ...process import lock
from .branches import Span
from .compiler import Cubin, cubins
from .driver import Card, api, checked

BRANCHES = 8  # streams that a graph is recorded on
_STAGINGS = 4  # uploads that may be on their way, and so calls that the host may be ahead
_OWN_STREAM = 2**18  # bytes from which an upload runs beside the kernels of the call before
_LONG_UPLOAD = 2**21  # and from which it does so even if the host is not far ahead


class Call(NamedTuple):
    """A node of a graph."""

    code: TritonKernel
    function: Any  # what `load` gave for the code
    slots: Sequence[Span]
    branch: int
    waits: Sequence[int]  # the calls on other branches that it follows


class Held:
    """Something of the driver's, which is given back when this is dropped."""

    def __init__(self, context: Context, handle: Any, release: str) -> None:
        self.handle = handle
        weakref.finalize(self, context.drop, release, handle).atexit = False


class _Function(NamedTuple):
    module: Held
    handle: Any
    cubin: Cubin


class _Staging:
    """Pinned memory for one call's inputs, and for large ones a place on the card where they wait for their turn."""

    def __init__(self, context: Context, nbytes: int) -> None:
        cu = api()
        self.host = Held(context, checked(cu.cuMemAllocHost(nbytes)), "cuMemFreeHost")
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(self.host.handle))
        self.card = Held(context, checked(cu.cuMemAlloc(nbytes)), "cuMemFree") if nbytes >= _OWN_STREAM else None
        self.arrived, self.taken = context.event(), context.event()


class Context:
    """Calls of the driver go inside `with context:`."""

    def __init__(self, card: Card) -> None:
        cu, self.card = api(), card
        self._dropped, self._recording, self._process = list[tuple[str, Any]](), False, os.getpid()
        self._context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(card.number))))
        self._stagings: list[_Staging | None] = [None] * _STAGINGS
        with self:
            alone = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
            self._stream, self._copies, *self._branches = (
                checked(cu.cuStreamCreate(alone)) for _ in range(2 + BRANCHES)
            )

    def __enter__(self) -> Any:
        cu = api()
        checked(cu.cuCtxPushCurrent(self._context))
        return cu

    def __exit__(self, *_: object) -> None:
        api().cuCtxPopCurrent()

    def drop(self, release: str, handle: Any) -> None:
        """The collector calls this at any moment and in any thread. What cannot be given back now waits its turn."""
        self._dropped.append((release, handle))
        if release == "cuMemFree" and self._process == os.getpid() and lock.acquire(blocking=False):
            try:
                with suppress(DeviceError):  # the next call reports a card that has failed
                    self._collect()
            finally:
                lock.release()

    def _collect(self) -> None:
        """Gives back what was dropped, once the calls that use it are done."""
        with lock, self as cu:
            while self._dropped and not self._recording:
                release, handle = self._dropped.pop()
                checked(cu.cuStreamSynchronize(self._stream))
                checked(getattr(cu, release)(handle))

    def event(self, timed: bool = False) -> Held:
        cu = api()
        flags = 0 if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        return Held(self, checked(cu.cuEventCreate(flags)), "cuEventDestroy")

    def allocate(self, nbytes: int) -> Held:
        """Zeros. Its handle is their address."""
        self._collect()
        with self as cu:
            full = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            if (answer := cu.cuMemAlloc(nbytes))[0] == full:
                gc.collect()  # a dropped model may be waiting for that
                self._collect()
                answer = cu.cuMemAlloc(nbytes)
            if answer[0] == full:
                free, _ = checked(cu.cuMemGetInfo())
                raise DeviceError(
                    f"{self.card.name} has {amount(free)} free, and {amount(nbytes)} more are needed; use a smaller "
                    'batch with accumulate, set memory_limit, or use precision="bfloat16"'
                )
            memory = Held(self, int(checked(answer)), "cuMemFree")
            checked(cu.cuMemsetD8Async(memory.handle, 0, nbytes, self._stream))
            return memory

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """The bytes at each address, of each length."""
        found = [np.empty(nbytes, np.uint8) for _, nbytes in ranges]
        with self as cu:
            for data, (address, nbytes) in zip(found, ranges):
                checked(cu.cuMemcpyDtoHAsync(data.ctypes.data, address, nbytes, self._stream))
            checked(cu.cuStreamSynchronize(self._stream))
        return found

    def write(self, address: int, data: np.ndarray) -> None:
        with self as cu:
            checked(cu.cuMemcpyHtoDAsync(address, data.ctypes.data, data.nbytes, self._stream))
            checked(cu.cuStreamSynchronize(self._stream))

    def upload(self, address: int, nbytes: int, fill: Callable[[np.ndarray], None]) -> None:
        """Does not wait for the card. `fill` is given the bytes to write into."""
        with self as cu:
            staging = self._stagings[0]
            # Where the card waits for the host, a second stream would only cost the host more calls.
            is_ahead = staging and cu.cuEventQuery(staging.taken.handle)[0]
            if staging and is_ahead:
                checked(cu.cuEventSynchronize(staging.taken.handle))
            if staging is None or staging.bytes.size < nbytes:
                staging = _Staging(self, nbytes)
            self._stagings = [*self._stagings[1:], staging]
            fill(staging.bytes)
            if staging.card and nbytes >= (_OWN_STREAM if is_ahead else _LONG_UPLOAD):
                checked(cu.cuMemcpyHtoDAsync(staging.card.handle, staging.host.handle, nbytes, self._copies))
                checked(cu.cuEventRecord(staging.arrived.handle, self._copies))
                checked(cu.cuStreamWaitEvent(self._stream, staging.arrived.handle, 0))
                checked(cu.cuMemcpyDtoDAsync(address, staging.card.handle, nbytes, self._stream))
            else:
                checked(cu.cuMemcpyHtoDAsync(address, staging.host.handle, nbytes, self._stream))
            checked(cu.cuEventRecord(staging.taken.handle, self._stream))

    def load(self, codes: Sequence[TritonKernel]) -> list[Any]:
        card, functions = self.card, []
        built = cubins(codes, card)
        with lock, self as cu:
            for cubin in built:
                if cubin.shared_bytes > card.shared_bytes:
                    raise CompileError(
                        f"a kernel needs {cubin.shared_bytes:,} bytes of shared memory, and {card.name} has "
                        f'{card.shared_bytes:,}; use device="gpu"'
                    )
                module = Held(self, checked(cu.cuModuleLoadData(cubin.image)), "cuModuleUnload")
                function = checked(cu.cuModuleGetFunction(module.handle, b"kernel"))
                most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked(cu.cuFuncSetAttribute(function, most, cubin.shared_bytes))
                functions.append(_Function(module, function, cubin._replace(image=b"")))
        return functions

    def record(self, calls: Sequence[Call], early: bool, marks: Sequence[Held] = ()) -> Held:
        """The calls as a graph. A kernel may start `early`. `marks` are events: before each call, and after."""
        self._collect()
        with lock, self as cu:
            first, used = self._branches[0], sorted({call.branch for call in calls} - {0})
            events = {i: self.event() for call in calls for i in call.waits}
            try:
                self._recording = True
                checked(cu.cuStreamBeginCapture(first, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
                for branch in used:
                    self._follow(self._branches[branch], first)
                for i, call in enumerate(calls):
                    stream = self._branches[call.branch]
                    for earlier in call.waits:
                        checked(cu.cuStreamWaitEvent(stream, events[earlier].handle, 0))
                    self._mark(marks[i : i + 1])
                    _launch(call, stream, early)
                    if i in events:
                        checked(cu.cuEventRecord(events[i].handle, stream))
                self._mark(marks[len(calls) :])
                for branch in used:
                    self._follow(first, self._branches[branch])
            finally:
                recorded, self._recording = cu.cuStreamEndCapture(first), False
            graph = Held(self, checked(recorded), "cuGraphDestroy")
            return Held(self, checked(cu.cuGraphInstantiate(graph.handle, 0)), "cuGraphExecDestroy")

    def _follow(self, stream: Any, other: Any) -> None:
        cu, event = api(), self.event()
        checked(cu.cuEventRecord(event.handle, other))
        checked(cu.cuStreamWaitEvent(stream, event.handle, 0))

    def _mark(self, events: Sequence[Held]) -> None:
        cu = api()
        for event in events:
            as_node = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL.value
            checked(cu.cuEventRecordWithFlags(event.handle, self._branches[0], as_node))

    def run(self, graph: Held) -> None:
        with self as cu:
            checked(cu.cuGraphLaunch(graph.handle, self._stream))

    def timer(self, calls: Sequence[Call]) -> Callable[[], list[float]]:
        """What runs the calls one after the other, and gives their seconds, less what a mark alone takes."""
        with self:
            marks = [self.event(timed=True) for _ in range(len(calls) + 2)]
        graph = self.record(calls, False, marks)

        def run() -> list[float]:
            self.run(graph)
            with self as cu:
                checked(cu.cuStreamSynchronize(self._stream))
                *times, idle = (checked(cu.cuEventElapsedTime(a.handle, b.handle)) / 1e3 for a, b in pairwise(marks))
            return [max(0, time - idle) for time in times]

        return run


def _tensor_map(address: int, d: Descriptor, swizzle: int, *box: int) -> Any:
    cu = api()
    return checked(
        cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            2,
            address + 2 * d.offset,
            [cu.cuuint64_t(d.columns), cu.cuuint64_t(d.rows)],
            [cu.cuuint64_t(2 * d.pitch)],
            [cu.cuuint32_t(n) for n in reversed(box)],
            [cu.cuuint32_t(1)] * 2,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle(swizzle),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _launch(call: Call, stream: Any, early: bool) -> None:
    """A descriptor is passed as its tensor map, its shape and its strides. The scratch pointers at the end are null."""
    cu, (_, function, cubin) = api(), call.function
    numbers = np.zeros(cubin.parameters, np.uint64)
    places = numbers.ctypes.data + 8 * np.arange(cubin.parameters, dtype=np.uint64)
    numbers[: len(call.slots)], maps = [address for address, _, _ in call.slots], []
    for i, (fields, box) in enumerate(zip(call.code.descriptors, cubin.boxes, strict=True)):
        d, at = Descriptor(*fields), len(call.slots) + 5 * i
        maps.append(_tensor_map(call.slots[d.slot][0], d, *box))
        places[at], numbers[at + 1 : at + 5] = maps[-1].getPtr(), (d.rows, d.columns, d.pitch, 1)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = call.code.programs, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = cubin.threads, 1, 1
    config.sharedMemBytes, config.hStream = cubin.shared_bytes, stream
    if early:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    checked(cu.cuLaunchKernelEx(config, function, places.ctypes.data, 0))
