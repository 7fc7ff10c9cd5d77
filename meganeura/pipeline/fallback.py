"""Which parts of a GPU program run on the CPU, and why."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..errors import UsageError
from ..ir import Computation, Target, toposort
from ..ops.scan import SCAN_GRAD, form_of

PARTS = ("ssm_scan", "optimizer")
# A thread's loops, which drivers end or time out when they are long.
_MOST_CHUNKS, _MOST_STATES = 2**16, 2**11


def asked_parts(on_cpu: Any) -> frozenset[str]:
    parts = list(on_cpu) if isinstance(on_cpu, Iterable) and not isinstance(on_cpu, str) else [on_cpu] if on_cpu else []
    if unknown := [part for part in parts if part not in PARTS]:
        raise UsageError(f'on_cpu takes "ssm_scan" and "optimizer", not {unknown[0]!r}')
    return frozenset(parts)


def scan_fallback(computation: Computation, target: Target, asked: bool) -> str | None:
    """Why the program's scans must run on the CPU, or None if they need not."""
    for node in toposort(computation.roots):
        if not node.op.part:
            continue
        if asked:
            return "asked for"
        form = form_of(node.inputs, *node.attrs)
        if form.chunks > _MOST_CHUNKS or form.width > _MOST_STATES:
            return f"{form.time:,} steps of {form.width:,} states make too long a loop for a shader"
        for part in ("summary", "carry", "gradients" if node.op is SCAN_GRAD else "output"):
            sweep = form._replace(part=part)
            if (buffers := len(sweep.operands) + 1) > target.max_buffers:
                return f"a kernel needs {buffers} buffers, and the adapter binds {target.max_buffers}"
            if (nbytes := sweep.size * node.dtype.nbytes) > target.max_bytes:
                return f"a kernel writes {nbytes:,} bytes, and the adapter binds {target.max_bytes:,}"
    return None
