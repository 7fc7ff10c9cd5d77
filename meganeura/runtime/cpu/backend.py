"""Runs a plan on the CPU."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...codegen import ceil_div, round_up
from ...codegen.c.emit import CKernel, emit, prelude
from ...errors import DeviceError, amount
from ...ir import Target
from ...ir.kernel import Kernel
from ...ir.variable import HOST_SPACE
from ...process import require_memory, usable_bytes, usable_threads
from ...schedule import Plan
from ..device import CodeLaunch, Device, Launcher, Memory, Timer
from .compiler import Compiler, runtime_source, unload

CPU_TARGET = Target(
    launch_seconds=1.5e-6,
    bytes_per_second=40e9,
    ops_per_second=80e9,
    matmul_flops=130e9,
    small_seconds=1e-4,
    max_buffers=30,
    max_bytes=2**40,
    alignment=64,
    parallel_results=2**13,
    cores=1,
)
_COMPILER_BYTES = 2**28  # for each C compiler that runs
_OFFERED_STATES, _REQUEST_STATE, _TILE_STATE = 0x1021, 0x1023, 18  # from Linux's asm/prctl.h, and XSAVE's numbering


def _arch_prctl(code: int, argument: Any) -> bool:
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, code)), argument) == 0


def _bfloat16_of(compiler: Compiler) -> dict[str, Any]:
    """A processor with AMX multiplies bfloat16 in vectors more slowly than float32, so it has tiles or nothing."""
    if "__AVX512BF16__" not in compiler.macros:
        return {}
    if "__AMX_BF16__" not in compiler.macros:
        return {"rounded_flops": 2 * CPU_TARGET.matmul_flops}
    offered = ctypes.c_uint64()
    if _arch_prctl(_OFFERED_STATES, ctypes.byref(offered)) and offered.value >> _TILE_STATE & 1:
        return {"rounded_flops": 6 * CPU_TARGET.matmul_flops, "tile_registers": True}
    return {}


def _permit_tiles() -> None:
    """This makes all signals' frames larger, so it is asked for only when a kernel needs it."""
    if not _arch_prctl(_REQUEST_STATE, ctypes.c_long(_TILE_STATE)):
        raise DeviceError('the system does not let this process use AMX; use precision="float32"')


class HostMemory(Memory):
    def __init__(self, nbytes: int) -> None:
        try:
            spare = np.zeros(nbytes + 64, np.uint8)
        except MemoryError:
            raise DeviceError(f"the CPU cannot allocate {amount(nbytes)} more") from None
        self.bytes = spare[-spare.ctypes.data % 64 :][:nbytes]
        self.address: int = self.bytes.ctypes.data
        self.nbytes = nbytes

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        require_memory(nbytes, "a copy of a tensor")
        return self.bytes[offset : offset + nbytes].copy()

    def write(self, offset: int, data: np.ndarray) -> None:
        self.bytes[offset : offset + data.nbytes] = data


class Cpu(Device[HostMemory]):
    name = "cpu"
    Code = CKernel
    space = HOST_SPACE

    def __init__(self, compiler: Compiler, threads: int | None = None) -> None:
        """By default there is a thread for each core that the process may use, within a container's quota."""
        self.compiler, self.capacity = compiler, usable_bytes()
        vectors: dict[str, Any] = {"vector_width": compiler.vector_width, "vector_registers": compiler.vector_registers}
        self.target = replace(CPU_TARGET, cores=threads or usable_threads(), **vectors, **_bfloat16_of(compiler))

    @cached_property
    def runtime(self) -> ctypes.CDLL:
        library = self.compiler.library(runtime_source())
        pointer, number = ctypes.c_void_p, ctypes.c_int
        library.run_plan.argtypes = [pointer, number, number, pointer, pointer, ctypes.c_longlong, pointer]
        library.run_plan.restype = None
        return library

    def allocate(self, nbytes: int) -> HostMemory:
        return HostMemory(nbytes)

    def emit(self, kernel: Kernel, variant: int = 0) -> Any:
        return emit(kernel, self.target, variant)

    def scratch_bytes(self, codes: Iterable[CKernel]) -> int:
        return self.target.cores * round_up(max(code.scratch_bytes for code in codes), 64)

    def source(self, code: CKernel, name: str) -> str:
        return code.source.replace("NAME", name)

    def load(self, plan: Plan[CodeLaunch]) -> Launcher:
        return _CpuLauncher(self, plan)


def _unload(libraries: Sequence[ctypes.CDLL]) -> None:
    for library in libraries:
        unload(library)


class _CpuLauncher(Launcher):
    def __init__(self, cpu: Cpu, plan: Plan[CodeLaunch]) -> None:
        super().__init__(cpu, plan)
        if any(code.in_tiles for code in self.codes):
            _permit_tiles()
        self._functions = self._build(cpu, self.codes)
        self._slots = [np.zeros(len(launch.slots), np.uint64) for launch in plan.launches]
        self._packs, self._tasks = self._tables(plan.packs)
        self.dispatches = sum(plan.repeats())
        self._threads = min(cpu.target.cores, int(self._packs[:, 1].max()))
        self._scratch_each = cpu.scratch_bytes(self.codes) // cpu.target.cores
        self._counters = HostMemory(64 * max(len(plan.launches), self.dispatches) * (self._threads + 1))
        self._run_plan = cpu.runtime.run_plan
        self._orders: dict[range, tuple[int, int, np.ndarray]] = {}

    def bind(self, chunks: Sequence[HostMemory]) -> None:
        self.chunks = chunks
        for slots, launch in zip(self._slots, self.plan.launches):
            slots[:] = [memory.address + offset for memory, offset, _ in map(self.locate, launch.slots)]
        scratch = chunks[-1].address if self._scratch_each else 0
        self._working = self._threads, self._counters.address, scratch, self._scratch_each
        self._inputs = [(i, x.within(chunks[x.region.chunk].bytes)) for i, x in self.plan.inputs.items()]

    def unbind(self) -> None:
        self.chunks, self._inputs = (), []

    def _build(self, cpu: Cpu, codes: Sequence[CKernel]) -> dict[CKernel, int]:
        """Compiles the kernels as several libraries at once, and gives each kernel's address."""
        parts = min(cpu.target.cores, ceil_div(len(codes), 4))
        named = [cpu.source(code, f"kernel{i // parts}") for i, code in enumerate(codes)]
        sources = ["\n".join([prelude(cpu.target.vector_width), *named[part::parts]]) for part in range(parts)]
        with ThreadPoolExecutor(usable_threads(_COMPILER_BYTES)) as pool:
            libraries = list(pool.map(cpu.compiler.library, sources))
        weakref.finalize(self, _unload, libraries).atexit = False
        functions = (libraries[i % parts][f"kernel{i // parts}"] for i in range(len(codes)))
        return {code: ctypes.cast(x, ctypes.c_void_p).value or 0 for code, x in zip(codes, functions)}

    def _tables(self, packs: Sequence[range]) -> tuple[np.ndarray, np.ndarray]:
        """runtime.c's packs, and the tasks that they point into."""
        rows, starts = list[tuple[int, ...]](), []
        for pack in packs:
            starts.append(len(rows))
            # Every kernel's tasks are spread over the whole pack, so a thread gets the same part of each.
            spread = []
            for i in pack:
                code, slots = self.plan.launches[i].code, self._slots[i].ctypes.data
                function = self._functions[code]
                spread += [((task + 0.5) / code.tasks, i, function, slots, task) for task in range(code.tasks)]
            rows += [row[2:] for row in sorted(spread)]
        tasks = np.array(rows, np.uint64)
        columns = [tasks.ctypes.data + np.array(starts) * tasks.strides[0], np.diff([*starts, len(rows)])]
        return np.stack(columns, 1).astype(np.uint64), tasks

    def upload(self, inputs: Sequence[np.ndarray]) -> None:
        for i, view in self._inputs:
            view[...] = inputs[i]

    def launch(self, packs: range) -> None:
        if (order := self._orders.get(packs)) is None:
            table = self._packs[np.concatenate([np.tile(stretch, count) for stretch, count in self.plan.runs(packs)])]
            order = self._orders[packs] = table.ctypes.data, len(table), table
        self._run_plan(order[0], order[1], *self._working, None)

    def timer(self, packs: Sequence[range]) -> Timer:
        tables, times = self._tables(packs), np.zeros(len(packs) + 1)

        def run() -> list[tuple[Sequence[int], float]]:
            self._run_plan(tables[0].ctypes.data, len(packs), *self._working, times.ctypes.data)
            return list(zip(packs, np.diff(times).tolist()))

        return run
