"""The selective scan of Mamba.

`scan` takes x, delta, a, b, c, d and h0, and gives the result and the last state. rewrites/scan.egg may add a gate z,
by whose SiLU the result is multiplied, and set the attribute that says to take the softplus of delta first.
`scan_grad` takes the same and the gradients of the two results, and gives those of the operands.

They are lowered to the passes of ir/scan.py, which work on chunks of time and store only the state between two chunks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import Target
from ..ir.op import batched
from ..ir.scan import ScanPass
from .arguments import argument_error, shape_error
from .core import Operand, apply, floats, full, results_of, with_results
from .tensor import Tensor

__all__ = ["ssm_scan"]
# A thread's loops, which a GPU's driver ends or times out when they are long.
_MOST_CHUNKS, _MOST_STATES = 2**16, 2**11


def ssm_scan(
    x: Operand,
    delta: Operand,
    a: Operand,
    b: Operand,
    c: Operand,
    d: Operand = None,
    h0: Operand = None,
    return_state: bool = False,
) -> Any:
    """Mamba's selective scan. For channel i and state s, it computes

        h[t] = exp(delta[t,i] · a[i,s]) · h[t−1] + delta[t,i] · b[t,s] · x[t,i]
        y[t,i] = Σₛ h[t] · c[t,s] + d[i] · x[t,i]

    Args:
        x, delta: Of shape (batch, time, channels), as the result y is.
        a: Of shape (channels, states). If it is positive, the growth over 16 steps must stay within float32 on a GPU.
        b, c: Of shape (batch, time, states).
        d: Of shape (channels,).
        h0: The state before the first step, of shape (batch, channels, states).
        return_state: Returns the pair of y and the last state.

    All seven inputs have gradients, also through the returned state, but there are no second derivatives. Only every
    16th state is stored for the backward pass. Write `mn.softplus(delta)` and `y * mn.silu(z)` as they are: the
    optimizer folds both into the scan's kernels.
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
    y, state = results_of(apply(SCAN, operands, False))
    return (y, state) if return_state else y


def _states(x: np.ndarray, delta: np.ndarray, a: np.ndarray, b: np.ndarray, h0: np.ndarray) -> list[np.ndarray]:
    """The state before each step, and after the last."""
    states = [h0]
    for t in range(x.shape[1]):
        step = delta[:, t, :, None]
        states.append(np.exp(step * a) * states[-1] + step * b[:, t, None] * x[:, t, :, None])
    return states


def _reference(x: Any, delta: Any, a: Any, b: Any, c: Any, d: Any, h0: Any, _softplus: bool) -> list[np.ndarray]:
    """The interpreter runs no rewrites, so its scans never have a gate or a softplus."""
    states = _states(x, delta, a, b, h0)
    return [np.einsum("tbis,bts->bti", states[1:], c) + d * x, states[-1]]


def _gradients_reference(*arguments: Any) -> list[np.ndarray]:
    x, delta, a, b, c, d, h0, g, dh, _ = arguments
    h, dstates = np.stack(_states(x, delta, a, b, h0), 1), []
    decay = np.exp(delta[..., None] * a)
    for t in reversed(range(x.shape[1])):
        dstates.append(dh + g[:, t, :, None] * c[:, t, None])
        dh = dstates[-1] * decay[:, t]
    dstate = np.stack(dstates[::-1], 1)
    ddrive, dexponent = np.einsum("btis,bts->bti", dstate, b), dstate * decay * h[:, :-1]
    return [
        ddrive * delta + g * d,
        ddrive * x + (dexponent * a).sum(3),
        np.einsum("btis,bti->is", dexponent, delta),
        np.einsum("btis,bti->bts", dstate, delta * x),
        np.einsum("btis,bti->bts", h[:, 1:], g),
        (g * x).sum((0, 1)),
        dh,
    ]


def _gradients(gs: Sequence[Tensor | None], ys: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    given = [full(y.shape, 0) if g is None else g for g, y in zip(gs, ys)]
    return results_of(apply(SCAN_GRAD, [*arguments[:-1], *given], arguments[-1]))


def _twice(*_: Any) -> None:
    raise argument_error("ssm_scan", "it has no second derivative, so its gradient cannot be differentiated")


def _run(form: ScanPass, part: str, given: dict[str, Tensor], **more: Tensor) -> dict[str, Tensor]:
    """One pass's results, by name."""
    form, given = form._replace(part=part), given | more
    return dict(zip(form.results, results_of(apply(PASS, [given[name] for name in form.operands], form))))


def _in_order(form: ScanPass, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """One kernel each way, which walks through time: for a few fast cores."""
    results = _run(form, "forward", given)
    if "g" in given:
        results |= _run(form, "backward", given, states=results["states"])
    return results


def _side_by_side(form: ScanPass, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each chunk from a state of zero, a short walk over the chunks, and each chunk again: fills a GPU at batch 1."""
    summary = _run(form, "summary", given)
    states = _run(form, "carry", given | summary)["states"]
    results = _run(form, "output", given, states=states) | {"states": states}
    if "g" in given:
        local = _run(form, "adjoint_summary", given)["local"]
        adjoints = _run(form, "adjoint_carry", given, local=local, span=summary["span"])["states"]
        results |= _run(form, "gradients", given, states=states, adjoints=adjoints) | {"dh0": adjoints[:, 0]}
    return results


def _too_long(form: ScanPass) -> str | None:
    long = form.chunks > _MOST_CHUNKS or form.width > _MOST_STATES
    return f"{form.time:,} steps of {form.width:,} states make too long a loop for a shader" if long else None


def _lower(*arguments: Any, target: Target) -> list[Tensor]:
    (batch, time, channels), gated = arguments[0].shape, len(arguments) in (9, 11)
    form = ScanPass("forward", batch, time, channels, arguments[2].shape[1], arguments[-1], gated)
    names = ["x", "delta", "a", "b", "c", "d", "h0", *["z"][: form.gated]]
    given = dict(zip([*names, "g", "gh"], arguments[:-1]))
    # Channels go last, where they fill a vector or a workgroup.
    given |= {
        key: x.swapaxes(-1, -2) for key, x in given.items() if key in ("a", "h0", "gh") and x._node.number is None
    }
    found = (_side_by_side if target.parallel_scan else _in_order)(form, given)
    if "g" in given:
        found |= {name: found[name].sum(axis) for name, axis in {"da": 0, "dd": 0, "db": 1, "dc": 1}.items()}
        found |= {name: found[name].swapaxes(-1, -2) for name in ("da", "db", "dc", "dh0")}
    return [found[f"d{x}"] for x in names] if "g" in given else [found["y"], found["states"][:, -1].swapaxes(-1, -2)]


SCAN = with_results(
    "scan",
    lambda *x: [x[0].shape, x[6].shape],
    _reference,
    _gradients,
    _lower,
    targeted=True,
    part="ssm_scan",
    carries=batched,
)
SCAN_GRAD = with_results(
    "scan_grad",
    lambda *x: [y.shape for y in x[:-3]],
    _gradients_reference,
    _twice,
    _lower,
    targeted=True,
    part="ssm_scan",
)
PASS = with_results(
    "scan_pass",
    lambda *arguments: [shape for _, shape in arguments[-1].results.values()],
    archetype="scan",
    writes_itself=True,
    part="ssm_scan",
    too_long=_too_long,
    flat=lambda node: node.attrs,
    text=lambda operands, x: [f"scan_{x.part}", *operands, *["softplus"][: x.softplus], *["gated"][: x.gated]],
)
