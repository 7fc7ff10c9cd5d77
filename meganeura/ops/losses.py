"""Losses. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from ..ir.types import BOOL, INT32
from . import elementwise, reductions
from .arguments import argument_error, broadcasts_to, is_several, shape_error, type_error
from .core import Operand, arange, floats, tensor
from .indexing import pick
from .marks import Bounds, checked
from .tensor import Tensor

__all__ = ["binary_cross_entropy", "cross_entropy", "huber_loss", "kl_div", "l1_loss", "mse_loss"]


def mean_over(losses: Tensor, counted: Tensor) -> Tensor:
    """The sum of the losses over the number of labels that count, or over their weights. It is 0 if none counts."""
    total = counted.sum()
    return losses.sum() / (
        elementwise.where(total == 0, 1.0, total) if total.dtype.is_float else elementwise.maximum(total, 1)
    )


def _check_reduction(op: str, reduction: str, *others: str) -> None:
    if not isinstance(reduction, str) or reduction not in (*others, "mean", "sum", "none"):
        listed = "".join(f'"{x}", ' for x in others)
        raise argument_error(op, f'reduction must be {listed}"mean", "sum" or "none", not {reduction!r}')


def reduced(op: str, losses: Tensor, reduction: str, counted: Tensor | None = None) -> Tensor:
    _check_reduction(op, reduction)
    if reduction == "mean":
        return losses.sum() / losses.size if counted is None else mean_over(losses, counted)
    return losses.sum() if reduction == "sum" else losses


def _paired(op: str, prediction: Operand, target: Operand) -> tuple[Tensor, Tensor]:
    """Refuses to broadcast: (N, 1) against (N,) would silently compare every pair."""
    prediction, target = floats(prediction), floats(target)
    if target.ndim and prediction.shape != target.shape:
        raise shape_error(op, "the prediction and the target must have one shape; reshape one", prediction, target)
    return prediction, target


def class_labels(op: str, logits: Tensor, labels: Tensor) -> Tensor:
    """Integer labels in the shape of `logits` without its last axis. A column of labels is accepted."""
    if labels.shape not in (logits.shape[:-1], (*logits.shape[:-1], 1)):
        raise shape_error(op, f"classes are on the last axis, so labels need shape {logits.shape[:-1]}", logits, labels)
    return labels.reshape(logits.shape[:-1])


def picked(x: Tensor, labels: Tensor) -> Tensor:
    """One element of each row. A select and a sum fuse with a softmax, where a gather and a scatter would not."""
    return elementwise.where(labels[..., None] == arange(x.shape[-1]), x, 0.0).sum(-1)


def cross_entropy(
    logits: Operand,
    labels: Operand,
    ignore_index: int = -100,
    label_smoothing: float = 0,
    reduction: str = "mean",
    weight: Operand = None,
) -> Tensor:
    """The loss for classification: −log softmax(logits) at each label.

    Args:
        logits: Scores with the classes on the last axis. PyTorch has them on the second.
        labels: Integer classes, in the shape of `logits` without its last axis. They may also be probabilities (soft
            labels) in the shape of `logits`.
        ignore_index: Labels with this value are skipped, as for padding. The mean is over all other labels, and is 0 if
            there are none.
        label_smoothing: The share of each label that is spread evenly over all classes.
        weight: Class weights, one for each class, as for imbalanced data. The mean over integer labels then divides by
            the sum of their weights. To train with them, pass
            `loss=functools.partial(mn.cross_entropy, weight=weights)`.
    """
    op = "cross_entropy"
    logits, target = floats(logits), tensor(labels)
    if not logits.ndim:
        raise shape_error(op, "the logits need an axis of classes", logits, target)
    if is_several(ignore_index) or isinstance(ignore_index, Tensor):  # PyTorch has the weights in its place
        raise argument_error(op, "the third argument is ignore_index, one integer; pass class weights as weight=")
    if not 0 <= label_smoothing <= 1:
        raise argument_error(op, f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    log_p = reductions.log_softmax(logits)
    classes, weights = logits.shape[-1], None if weight is None else floats(weight)
    if weights is not None and weights.shape != (classes,):
        raise shape_error(op, f"weight must have one number for each of the {classes} classes", logits, weights)

    def weighted(x: Tensor) -> Tensor:
        return x if weights is None else x * weights

    def smoothed(losses: Tensor) -> Tensor:
        return (
            losses * (1 - label_smoothing) - weighted(log_p).mean(-1) * label_smoothing if label_smoothing else losses
        )

    if target.dtype.is_float:
        if target.shape != logits.shape:
            raise type_error(op, "labels must be integers, or probabilities in the shape of the logits", logits, target)
        if classes == 1:
            raise shape_error(op, "the loss of one class is always 0; use binary_cross_entropy", logits, target)
        # A class of probability 0 adds nothing, even where its logit is −inf.
        log_p_used = elementwise.where((target == 0) & ~elementwise.isfinite(log_p), 0.0, log_p)
        return reduced(op, smoothed(-(weighted(target) * log_p_used).sum(-1)), reduction)
    labels = target.astype(INT32) if target.dtype is BOOL else labels
    target = class_labels(op, logits, checked(labels, Bounds(op, 0, classes, ignore_index)))
    counted = target != ignore_index
    losses, shares = -picked(log_p, target), counted
    if weights is not None:
        shares = elementwise.where(counted, pick(weights, elementwise.where(counted, target, 0), 0), 0.0)
        losses = losses * shares
    return reduced(op, elementwise.where(counted, smoothed(losses), 0.0), reduction, shares)


def binary_cross_entropy(
    logits: Operand, targets: Operand, reduction: str = "mean", pos_weight: Operand = None
) -> Tensor:
    """The loss for binary and multi-label classification. It is PyTorch's `binary_cross_entropy_with_logits`.

    Args:
        logits: Scores before the sigmoid, not probabilities.
        targets: Numbers from 0 to 1, in the shape of `logits`.
        pos_weight: A factor for the loss of positive targets, as for imbalanced data. It may have one for each class.
    """
    op = "binary_cross_entropy"
    z, t = _paired(op, logits, targets)
    if pos_weight is not None and not broadcasts_to((pos_weight := floats(pos_weight)).shape, z.shape):
        raise shape_error(op, "pos_weight must broadcast to the logits", z, pos_weight)
    positive = t if pos_weight is None else t * pos_weight
    return reduced(op, positive * elementwise.softplus(-z) + (1 - t) * elementwise.softplus(z), reduction)


def mse_loss(prediction: Operand, target: Operand, reduction: str = "mean") -> Tensor:
    """The mean squared error between `prediction` and `target`."""
    prediction, target = _paired("mse_loss", prediction, target)
    error = prediction - target
    return reduced("mse_loss", error * error, reduction)


def l1_loss(prediction: Operand, target: Operand, reduction: str = "mean") -> Tensor:
    """The mean absolute error between `prediction` and `target`."""
    prediction, target = _paired("l1_loss", prediction, target)
    return reduced("l1_loss", elementwise.abs(prediction - target), reduction)


def huber_loss(prediction: Operand, target: Operand, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """A loss that is squared for small errors between `prediction` and `target`, and linear for large ones.

    It is e² / 2 for an error e of at most `delta`, and delta · (|e| − delta / 2) beyond that.
    """
    prediction, target = _paired("huber_loss", prediction, target)
    if isinstance(delta, Tensor) or not delta > 0:
        raise argument_error("huber_loss", f"delta must be positive, and a plain number, not {delta}")
    error = prediction - target
    near = elementwise.clip(error, -delta, delta)
    return reduced("huber_loss", near * (error - 0.5 * near), reduction)


def kl_div(log_probs: Operand, target: Operand, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The Kullback–Leibler divergence, as for distillation: t · (log t − log_probs), which is 0 where t is 0.

    Args:
        log_probs: The model's log-probabilities.
        target: The probabilities t.
        reduction: As in PyTorch, "mean" is over all elements. For the mean divergence pass "batchmean", which divides
            the sum by the length of the first axis.
        log_target: Says that `target` holds log-probabilities too.
    """
    _check_reduction("kl_div", reduction, "batchmean")
    log_q, target = _paired("kl_div", log_probs, target)
    p = elementwise.exp(target) if log_target else target
    # The selects keep 0 · inf out of the loss and its gradients.
    log_p = target if log_target else elementwise.log(elementwise.where(p == 0, 1.0, p))
    losses = p * elementwise.where(p == 0, 0.0, log_p - log_q)
    if reduction == "batchmean":
        return losses.sum() / (len(losses) if losses.ndim else 1)
    return reduced("kl_div", losses, reduction)
