"""The cost model: time, from shapes and the device's constants. A choice is priced in whole picoseconds."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from .ir import Node, Target
from .ir.kernel import LOAD, Kernel
from .ir.op import Op
from .ops.elementwise import EXP


def _picoseconds(seconds: float) -> int:
    return round(seconds * 1e12)


def store_cost(nbytes: int, launches: int, target: Target) -> int:
    return _picoseconds(launches * target.launch_seconds + nbytes / target.bytes_per_second)


def load_cost(node: Node, reads: int, target: Target) -> int:
    """An element that is read again comes from the cache."""
    return 1 + _picoseconds(node.nbytes * min(1, reads / node.size) / target.bytes_per_second)


def compute_cost(op: Op, attrs: tuple[Any, ...], elements: int, target: Target) -> int:
    """Structured ops are never recomputed, so their cost is no part of any choice."""
    if op.archetype == "matmul":
        batch, m, n, k = attrs[0][:4]
        # Even a tiny product has the latency of its loop over k.
        return _picoseconds(target.launch_seconds + 2 * batch * m * n * k / target.matmul_flops)
    if op.archetype == "rows":
        return _picoseconds(target.launch_seconds / 4 + 2 * elements * attrs[0].length / target.ops_per_second)
    return _picoseconds(elements * op.cost / target.ops_per_second)


class Work(NamedTuple):
    """What a kernel must do at the least."""

    nbytes: int  # each element that it reads or writes, once
    product_flops: int  # in matmuls and attention
    other_flops: int  # one for each elementwise op, whatever it takes
    instructions: int  # what those take

    @property
    def flops(self) -> int:
        return self.product_flops + self.other_flops

    def seconds(self, target: Target) -> float:
        arithmetic = self.product_flops / target.matmul_flops + self.instructions / target.ops_per_second
        return target.launch_seconds + self.nbytes / target.bytes_per_second + arithmetic


def _attention_flops(f: Any) -> int:
    seen = sum(max(0, min(f.keys - 1, i - f.form.nearest) - max(0, i - f.form.farthest) + 1) for i in range(f.queries))
    near, far = {"forward": (1, 1), "queries": (2, 1), "keys": (2, 2)}[f.part]
    return 2 * f.batch * f.heads * seen * (near * f.width + far * f.value_width)


@lru_cache(maxsize=4096)
def work(kernel: Kernel) -> Work:
    values = kernel.values
    counts = [0] * len(values)  # the elements of each value that are needed
    nbytes = products = others = instructions = 0
    for value, _ in kernel.stores:
        counts[value] = values[value].size
        nbytes += values[value].size * values[value].dtype.nbytes
    for i, (op, args, attrs, dtype, _) in reversed(list(enumerate(values))):
        for arg in args:
            needed = values[arg].size if op.archetype else counts[i]
            counts[arg] = min(values[arg].size, counts[arg] + needed)
        if op is LOAD:
            nbytes += counts[i] * dtype.nbytes
        elif op.archetype in ("matmul", "attention"):
            products += _attention_flops(attrs[0]) if op.writes_itself else 2 * values[i].size * attrs[0].k
        elif op.archetype == "scan":
            f = attrs[0]
            passes = 3 if f.part in ("backward", "gradients") else 1
            steps = passes * f.batch * (f.chunks if f.part.endswith("carry") else f.time) * f.channels * f.width
            others, instructions = others + 7 * steps, instructions + (6 + EXP.cost) * steps
        else:
            count = values[args[-1]].size if op.archetype else counts[i]
            others += count * bool(op.elementwise or op.archetype)
            instructions += count * (op.cost or bool(op.archetype))
    return Work(nbytes, products, others, instructions)
