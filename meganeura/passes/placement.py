"""Moves parts of a program to the host's CPU: those that the user names, and those that the device cannot run."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from ..errors import UsageError
from ..ir import Computation, Node, Target, make, toposort
from ..ir.node import RESULT
from ..ir.op import OPS
from ..ops import Tensor
from ..ops.core import HANDOVER


def asked_parts(on_cpu: Any) -> frozenset[str]:
    known = [*dict.fromkeys(op.part for op in OPS.values() if op.part), "optimizer"]
    parts = list(on_cpu) if isinstance(on_cpu, Iterable) and not isinstance(on_cpu, str) else [on_cpu] if on_cpu else []
    if unknown := [part for part in parts if part not in known]:
        names = " and ".join(f'"{part}"' for part in known)
        raise UsageError(f"on_cpu takes {names}, not {unknown[0]!r}")
    return frozenset(parts)


def _misfit(node: Node, target: Target) -> str | None:
    """Why the kernels that the op becomes are beyond the target."""
    assert node.op.lowering
    lowered = node.op.lowering(*map(Tensor, node.inputs), *node.attrs, target=target)
    roots = [x._node for x in (lowered if node.op.results else [lowered])]
    own = toposort(roots, lambda x: () if x in node.inputs else x.inputs)
    for kernel in (x for x in own if x.op.part and x not in node.inputs):
        if kernel.op.too_long and (why := kernel.op.too_long(*kernel.attrs)):
            return str(why)
        if kernel.nbytes > target.max_bytes:
            return f"a kernel writes {kernel.nbytes:,} bytes, and the adapter binds {target.max_bytes:,}"
    return None


def host_parts(computation: Computation, target: Target, asked: Collection[str]) -> dict[str, str]:
    """The parts that run on the host, and why."""
    parts = {"optimizer": "asked for"} if computation.on_cpu else {}
    for node in toposort(computation.roots) if target.offloads else ():
        part = node.op.part
        if part and part not in parts and (why := "asked for" if part in asked else _misfit(node, target)):
            parts[part] = why
    return parts


def place(computation: Computation, parts: Collection[str]) -> Computation:
    """Hands over the operands and results of those parts' ops. Fusion then stores them, so nothing else crosses."""

    def handed_over(node: Node) -> Node:
        return make(HANDOVER, [node]) if node.number is None else node

    def visit(node: Node) -> Node:
        if node.op.part in parts:
            node = node.with_inputs(list(map(handed_over, node.inputs)))
        op = node.inputs[0].op if node.op is RESULT else node.op
        return handed_over(node) if op.part in parts and not node.op.results else node

    return replace(computation.rebuild(visit), host_parts=frozenset(parts)) if parts else computation
