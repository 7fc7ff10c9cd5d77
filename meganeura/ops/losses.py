"""Losses. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from ..ir.types import BOOL, INT32
from . import elementwise, reductions
from .arguments import argument_error, shape_error, type_error
from .core import Operand, arange, floats, tensor
from .marks import Bounds, checked
from .tensor import Tensor

__all__ = ["binary_cross_entropy", "cross_entropy", "l1_loss", "mse_loss"]


def mean_over(losses: Tensor, counted: Tensor) -> Tensor:
    """The sum of the losses over the number of labels that count, or 0 if none does."""
    return losses.sum() / elementwise.maximum(counted.sum(), 1)


def _reduced(op: str, losses: Tensor, reduction: str, counted: Tensor | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise argument_error(op, f'reduction must be "mean", "sum" or "none", not {reduction!r}')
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
    logits: Operand, labels: Operand, ignore_index: int = -100, label_smoothing: float = 0, reduction: str = "mean"
) -> Tensor:
    """−log softmax(logits)[label], with classes on the last axis.

    `labels` are integers, or probabilities in the shape of `logits`. The mean is over labels that are not
    `ignore_index`, and is 0 if there are none.
    """
    op = "cross_entropy"
    logits, target = floats(logits), tensor(labels)
    if not logits.ndim:
        raise shape_error(op, "the logits need an axis of classes", logits, target)
    if not 0 <= label_smoothing <= 1:
        raise argument_error(op, f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    log_p = reductions.log_softmax(logits)
    classes = logits.shape[-1]

    def smoothed(losses: Tensor) -> Tensor:
        return losses * (1 - label_smoothing) - log_p.mean(-1) * label_smoothing if label_smoothing else losses

    if target.dtype.is_float:
        if target.shape != logits.shape:
            raise type_error(op, "labels must be integers, or probabilities in the shape of the logits", logits, target)
        if classes == 1:
            raise shape_error(op, "the loss of one class is always 0; use binary_cross_entropy", logits, target)
        # A class of probability 0 adds nothing, even where its logit is −inf.
        log_p_used = elementwise.where((target == 0) & ~elementwise.isfinite(log_p), 0.0, log_p)
        return _reduced(op, smoothed(-(target * log_p_used).sum(-1)), reduction)
    labels = target.astype(INT32) if target.dtype is BOOL else labels
    target = class_labels(op, logits, checked(labels, Bounds(op, 0, classes, ignore_index)))
    counted = target != ignore_index
    losses = -picked(log_p, target)
    return _reduced(op, elementwise.where(counted, smoothed(losses), 0.0), reduction, counted)


def binary_cross_entropy(logits: Operand, targets: Operand, reduction: str = "mean") -> Tensor:
    """−t · log sigmoid(z) − (1 − t) · log(1 − sigmoid(z)), for logits z."""
    z, t = _paired("binary_cross_entropy", logits, targets)
    losses = t * elementwise.softplus(-z) + (1 - t) * elementwise.softplus(z)
    return _reduced("binary_cross_entropy", losses, reduction)


def mse_loss(prediction: Operand, target: Operand, reduction: str = "mean") -> Tensor:
    """(prediction − target)²."""
    prediction, target = _paired("mse_loss", prediction, target)
    error = prediction - target
    return _reduced("mse_loss", error * error, reduction)


def l1_loss(prediction: Operand, target: Operand, reduction: str = "mean") -> Tensor:
    """|prediction − target|."""
    prediction, target = _paired("l1_loss", prediction, target)
    return _reduced("l1_loss", elementwise.abs(prediction - target), reduction)
