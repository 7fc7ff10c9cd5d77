"""The selective scan of Mamba.

The ops `scan` and `scan_state` take x, delta, a, b, c, d and h0. rewrites/scan.egg may add a gate z, by whose SiLU
the result is multiplied, and set the attribute that says to take the softplus of delta first. `scan_grad` takes the
same, then the gradients of the result and of the last state; its second attribute says whose gradient it is.

They are lowered to `sweep`s, which work on chunks of time and store only the state between two chunks.
"""

from __future__ import annotations

import math
from typing import Literal, overload

from ..ir import Node
from ..ir.sweep import Sweep
from . import layout
from .core import Operand, apply, floats, full, shape_error
from .tensor import Tensor

SCANS = ("scan", "scan_state", "scan_grad")


@overload
def ssm_scan(
    x: Operand,
    delta: Operand,
    a: Operand,
    b: Operand,
    c: Operand,
    d: Operand = None,
    h0: Operand = None,
    return_state: Literal[False] = False,
) -> Tensor: ...
@overload
def ssm_scan(
    x: Operand,
    delta: Operand,
    a: Operand,
    b: Operand,
    c: Operand,
    d: Operand = None,
    h0: Operand = None,
    *,
    return_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def ssm_scan(
    x: Operand,
    delta: Operand,
    a: Operand,
    b: Operand,
    c: Operand,
    d: Operand = None,
    h0: Operand = None,
    return_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """For channel i and state s:  h[t] = exp(Δ[t,i] · a[i,s]) · h[t−1] + Δ[t,i] · b[t,s] · x[t,i], and
    y[t,i] = Σₛ h[t] · c[t,s] + d[i] · x[t,i].

    `x` and `delta` are (batch, T, D), `a` is (D, S), `b` and `c` are (batch, T, S), `d` is (D,), and `h0`, the state
    before the first step, is (batch, D, S). With `return_state` the result is y and the last state. All have
    gradients, but no second derivatives.
    """
    x, delta, a, b, c = map(floats, (x, delta, a, b, c))
    if x.ndim != 3 or a.ndim != 2:
        raise shape_error("ssm_scan", "x must be (batch, T, D) and a (D, S)", x, delta, a, b, c)
    (batch, time, channels), states = x.shape, a.shape[1]
    shapes = {"delta": x.shape, "a": (channels, states), "b": (batch, time, states), "c": (batch, time, states)}
    shapes |= {"d": (channels,), "h0": (batch, channels, states)}
    d, h0 = (full(shapes[name], 0) if t is None else floats(t) for name, t in (("d", d), ("h0", h0)))
    operands = [x, delta, a, b, c, d, h0]
    for (name, shape), given in zip(shapes.items(), operands[1:]):
        if given.shape != shape:
            raise shape_error("ssm_scan", f"{name} must have shape {shape}, not {given.shape}", *operands)
    y = apply("scan", operands, False)
    return (y, apply("scan_state", operands, False)) if return_state else y


def sweep_of(node: Node) -> Sweep:
    """The sizes and options of a scan op."""
    gated = len(node.inputs) - 2 * (node.op == "scan_grad") > 7
    batch, time, channels = node.inputs[0].shape
    return Sweep("forward", batch, time, channels, node.inputs[2].shape[1], node.attrs[0], gated)


def _run(form: Sweep, part: str, given: dict[str, Tensor], **more: Tensor) -> dict[str, Tensor]:
    """One sweep's results, by name."""
    form, given = form._replace(part=part), given | more
    packed = apply("sweep", [given[name] for name in form.operands], form)
    results = {}
    for name, (start, shape) in form.results.items():
        results[name] = layout.narrow(packed, 0, start, math.prod(shape)).reshape(shape)
    return results


def _in_order(form: Sweep, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """One kernel each way, which walks through time: for a few fast cores."""
    results = _run(form, "forward", given)
    if "g" in given:
        results |= _run(form, "backward", given, states=results["states"])
    return results


def _side_by_side(form: Sweep, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each chunk from a state of zero, a short walk over the chunks, and each chunk again: fills a GPU at batch 1."""
    summary = _run(form, "summary", given)
    states = _run(form, "carry", given | summary)["states"]
    results = _run(form, "output", given, states=states) | {"states": states}
    if "g" in given:
        local = _run(form, "adjoint_summary", given)["local"]
        adjoints = _run(form, "adjoint_carry", given, local=local, span=summary["span"])["states"]
        results |= _run(form, "gradients", given, states=states, adjoints=adjoints) | {"dh0": adjoints[:, 0]}
    return results


def _handed_over(x: Tensor) -> Tensor:
    constant = x._node.op == "const"
    return x if constant else apply("handover", [x])


def lower_scan(node: Node, where: Literal["cpu", "gpu", "fallback"]) -> Node:
    """A scan op as sweeps. In a fallback, what passes between the devices is marked, so that nothing else does."""
    form = sweep_of(node)
    names = ["x", "delta", "a", "b", "c", "d", "h0", *["z"][: form.gated], "g", "gh"]
    given = dict(zip(names, map(Tensor, node.inputs)))
    # Channels go last, where they fill a vector or a workgroup.
    given |= {
        name: given[name].swapaxes(-1, -2)
        for name in ("a", "h0", "gh")
        if name in given and given[name]._node.op != "const"
    }
    if where == "fallback":
        given = {name: _handed_over(x) for name, x in given.items()}
    parts = (_side_by_side if where == "gpu" else _in_order)(form, given)

    wanted = "y" if node.op == "scan" else "state" if node.op == "scan_state" else f"d{names[node.attrs[1]]}"
    result = parts["states"][:, -1] if wanted == "state" else parts[wanted]
    if wanted in ("da", "dd"):
        result = result.sum(0)
    elif wanted in ("db", "dc"):
        result = result.sum(1)
    if wanted in ("state", "da", "db", "dc", "dh0"):
        result = result.swapaxes(-1, -2)
    return (_handed_over(result) if where == "fallback" else result)._node
