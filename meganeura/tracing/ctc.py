"""The loss of connectionist temporal classification. It is a loop over time, so it cannot be among the other losses."""

from __future__ import annotations

import math
from functools import reduce

from ..ops import Tensor, layout
from ..ops.arguments import argument_error, integer, shape_error
from ..ops.core import Operand, arange, expand, floats, tensor
from ..ops.elementwise import exp, log, maximum, stop_gradient, where
from ..ops.indexing import gather_along
from ..ops.losses import reduced
from ..ops.marks import Bounds, checked
from ..ops.reductions import logsumexp
from .loops import scan

_NEVER = -1e30  # the logarithm of 0. With −inf, states that no path reaches would make the gradients NaN


def _log_likelihoods(log_probs: Tensor, states: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> Tensor:
    """`states` are each example's labels, with a blank before, between and after them."""
    time, (batch, count) = len(log_probs), states.shape
    emitted = gather_along(log_probs, states[None], 2)

    def shifted(x: Tensor, by: int, fill: float) -> Tensor:
        return layout.pad_axis(x, 1, by, 0, value=fill)[:, :count]

    # A path may leap over the blank between two labels, unless they are equal.
    leaps = states != shifted(states, 2, -1)

    def step(alpha: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        ways = alpha, shifted(alpha, 1, _NEVER), where(leaps, shifted(alpha, 2, _NEVER), _NEVER)
        top = stop_gradient(reduce(maximum, ways))
        following = top + log(reduce(Tensor.__add__, (exp(way - top) for way in ways))) + now[1]
        return where(now[0] < input_lengths[:, None], following, alpha), None

    start = expand(where(arange(count) == 0, 0.0, _NEVER), (batch, count))
    alpha, _ = scan(step, start, (arange(time), where(emitted < _NEVER, _NEVER, emitted)))
    back = 2 * target_lengths[:, None] - arange(count)
    return logsumexp(where((back == 0) | (back == 1), alpha, _NEVER), 1)


def ctc_loss(
    log_probs: Operand,
    targets: Operand,
    input_lengths: Operand,
    target_lengths: Operand,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The connectionist temporal classification (CTC) loss, for sequences whose alignment is unknown.

    The values are PyTorch's. The gradient is PyTorch's once it has passed through `log_softmax`. The mean first divides
    each example's loss by its number of labels.

    Args:
        log_probs: Log-probabilities of shape (time, batch, classes).
        targets: Labels, padded to (batch, length). PyTorch's concatenated form is not taken.
        input_lengths, target_lengths: How many steps and how many labels each example has.
        blank: The class that stands for no label.
        zero_infinity: If no alignment fits, the loss is inf and has no gradient. This makes it 0 instead.
    """
    op, log_probs = "ctc_loss", floats(log_probs)
    if log_probs.ndim != 3 or (padded := tensor(targets)).ndim != 2 or len(padded) != log_probs.shape[1]:
        problem = "needs log-probabilities (time, batch, classes), and targets that are padded to (batch, length)"
        raise shape_error(op, problem, log_probs, tensor(targets))
    (time, batch, classes), longest = log_probs.shape, padded.shape[1]
    if not 0 <= integer(op, "blank", blank) < classes:
        raise argument_error(op, f"blank must be one of the {classes} classes, not {blank}")
    steps = checked(input_lengths, Bounds(f"{op}'s input_lengths", 0, time + 1))
    lengths = checked(target_lengths, Bounds(f"{op}'s target_lengths", 0, longest + 1))
    if not steps.shape == lengths.shape == (batch,):
        raise shape_error(op, f"both lengths must have shape {(batch,)}", steps, lengths)
    labels = checked(where(arange(longest) < lengths[:, None], padded, blank), Bounds(op, 0, classes))
    losses = -_log_likelihoods(log_probs, layout.pad_axis(labels, 1, 1, 1, 2, blank), steps, lengths)
    losses = where(losses > -_NEVER / 2, 0.0 if zero_infinity else math.inf, losses)
    return reduced(op, losses / maximum(lengths, 1) if reduction == "mean" else losses, reduction)
