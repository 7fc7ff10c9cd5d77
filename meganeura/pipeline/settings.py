"""The arguments that `compile` and `Trainer` share, checked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ..egraph import RuleFile, read_rules
from ..errors import UsageError
from ..ops.core import integer
from ..passes.placement import asked_parts
from ..runtime import Device, Interpreter, Workspace, open_device

_MOST_THREADS = 1024


@dataclass(frozen=True)
class Settings:
    device: Device[Any] | Interpreter
    optimize: bool
    on_cpu: frozenset[str]
    seed: int
    rules: tuple[RuleFile, ...]
    memory_limit: int | None
    tune: bool
    threads: int | None
    greedy: bool = False  # fuses only values that have one reader: the yardstick of benchmarks/optimizer.py
    tuned: dict[str, int] = field(default_factory=dict)  # the variant of each kernel so far, which checkpoints keep
    workspace: Workspace = field(default_factory=Workspace)  # of all the programs that are compiled with these
    programs: WeakKeyDictionary[Any, None] = field(default_factory=WeakKeyDictionary)  # those, the oldest first

    @staticmethod
    def of(
        device: str,
        *,
        optimize: bool,
        on_cpu: Any,
        seed: int,
        rules: Any,
        memory_limit: Any,
        tune: bool,
        threads: Any,
        adapter: int = 0,
    ) -> Settings:
        if threads is not None and (threads := integer("compile", "threads", threads, 1)) > _MOST_THREADS:
            raise UsageError(f"threads must be at most {_MOST_THREADS}, not {threads}")
        parts, opened = asked_parts(on_cpu), open_device(device, threads, adapter)
        seed = integer("compile", "seed", seed) % 2**63
        if memory_limit is not None:
            whole = isinstance(memory_limit, float) and memory_limit.is_integer()  # such as 2e9
            memory_limit = integer(
                "compile", "memory_limit, in bytes,", int(memory_limit) if whole else memory_limit, 1
            )
        optimize, parts = (
            bool(optimize) and isinstance(opened, Device),
            parts if opened.target.offloads else frozenset(),
        )
        return Settings(opened, optimize, parts, seed, read_rules(rules), memory_limit, bool(tune), threads)
