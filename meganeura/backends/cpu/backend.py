"""Runs a plan on the CPU."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from ...ir import Target
from ...ir.kernel import Kernel
from ...resources import resource
from ...schedule import Plan
from ..device import Device, Executable, Memory
from .compiler import Compiler
from .emit import Machine, emit, prelude

CPU_TARGET = Target(
    launch_seconds=1.5e-6,
    bytes_per_second=40e9,
    ops_per_second=80e9,
    matmul_flops=150e9,
    max_buffers=30,
    max_bytes=2**40,
    alignment=64,
    parallel_results=2**13,
)


class HostMemory(Memory):
    def __init__(self, nbytes: int) -> None:
        spare = np.zeros(nbytes + 64, np.uint8)
        self.bytes = spare[-spare.ctypes.data % 64 :][:nbytes]
        self.address: int = self.bytes.ctypes.data

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        return self.bytes[offset : offset + nbytes].copy()

    def write(self, offset: int, data: np.ndarray) -> None:
        self.bytes[offset : offset + data.nbytes] = data


class Cpu(Device[HostMemory]):
    name = "cpu"
    target = CPU_TARGET

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.machine = Machine(compiler.vector_width, compiler.vector_registers, threads)

    @cached_property
    def runtime(self) -> ctypes.CDLL:
        library = self.compiler.library((resource("kernels") / "c" / "runtime.c").read_text(encoding="utf-8"))
        pointer, number = ctypes.c_void_p, ctypes.c_int
        library.run_plan.argtypes = [pointer, number, number, pointer, pointer, ctypes.c_longlong]
        library.run_plan.restype = None
        return library

    def allocate(self, nbytes: int) -> HostMemory:
        return HostMemory(nbytes)

    def source(self, kernel: Kernel, name: str) -> str:
        return emit(kernel, self.machine).source.replace("NAME", name)

    def load(self, plan: Plan) -> Executable:
        return _CpuExecutable(self, plan)


def _unload(libraries: Sequence[ctypes.CDLL]) -> None:
    for library in libraries:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


class _CpuExecutable(Executable):
    def __init__(self, cpu: Cpu, plan: Plan) -> None:
        super().__init__(cpu, plan)
        kernels = {launch.kernel: emit(launch.kernel, cpu.machine) for launch in plan.launches}
        functions = self._build(cpu, list(kernels))
        self._slots = [
            np.array([memory.address + offset for memory, offset, _ in map(self.locate, launch.slots)], np.uint64)
            for launch in plan.launches
        ]
        steps = [
            (functions[x.kernel], slots.ctypes.data, kernels[x.kernel].tasks)
            for x, slots in zip(plan.launches, self._slots)
        ]
        self._steps = np.array(steps, np.uint64)
        threads = min(cpu.machine.threads, max(kernel.tasks for kernel in kernels.values()))
        each = -(-max(kernel.scratch_bytes for kernel in kernels.values()) // 64) * 64
        self.scratch_bytes = threads * each
        self._scratch, self._counters = HostMemory(threads * each), HostMemory(64 * len(steps) * (threads + 1))
        self._run_plan = cpu.runtime.run_plan
        self._first_step = self._steps.ctypes.data
        self._workspace = threads, self._counters.address, self._scratch.address, each
        self._inputs = self.input_arrays([memory.bytes for memory in self.chunks])

    def _build(self, cpu: Cpu, kernels: list[Kernel]) -> dict[Kernel, int]:
        """Compiles the kernels as several libraries at once, and gives each kernel's address."""
        parts = min(cpu.machine.threads, -(-len(kernels) // 4))
        groups = [kernels[i::parts] for i in range(parts)]
        sources = [
            "\n".join(
                [prelude(cpu.machine.width), *(cpu.source(kernel, f"kernel{i}") for i, kernel in enumerate(group))]
            )
            for group in groups
        ]
        with ThreadPoolExecutor(parts) as pool:
            libraries = list(pool.map(cpu.compiler.library, sources))
        weakref.finalize(self, _unload, libraries).atexit = False
        return {
            kernel: ctypes.cast(library[f"kernel{i}"], ctypes.c_void_p).value or 0
            for group, library in zip(groups, libraries)
            for i, kernel in enumerate(group)
        }

    def launch(self, launches: range) -> None:
        self._run_plan(self._first_step + launches.start * self._steps.strides[0], len(launches), *self._workspace)
