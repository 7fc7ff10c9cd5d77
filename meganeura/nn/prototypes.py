"""Classification by the cosine to a prototype of each class."""

from __future__ import annotations

import numpy as np

from ..ops import Tensor, losses
from ..ops.arguments import argument_error, integer, shape_error
from ..ops.core import Operand, arange, floats
from ..ops.elementwise import where
from ..ops.marks import Bounds, checked
from ..ops.norms import rms_norm
from ..ops.state import Buffer, Parameter
from . import init
from .module import Module

_MOST_REPELLED = 2048  # classes; the work grows with their square


def _separated(classes: int, width: int) -> np.ndarray:
    """Unit vectors that are as far apart as can be for up to 2 · width classes, and pushed apart beyond that."""
    if classes <= 2 * width:
        simplex = 1 < classes <= width + 1
        axes = np.linalg.qr(init.generator().normal(size=(width, min(width, classes - simplex))))[0].T
        # Directions at right angles to (1, …, 1) give the corners of a regular simplex.
        points = np.linalg.svd(np.ones((1, classes)))[2][1:].T @ axes if simplex else np.vstack([axes, -axes])[:classes]
    else:
        points = init.generator().normal(size=(classes, width))
        for step in np.geomspace(0.3, 0.005, 300 * (classes <= _MOST_REPELLED and width > 1)):
            points /= np.linalg.norm(points, axis=1, keepdims=True)
            distances = np.maximum(1 - points @ points.T, 1e-9) + 3 * np.eye(classes)
            weights = (distances.min(1, keepdims=True) / distances) ** 8 * (1 - np.eye(classes))
            push = weights.sum(1, keepdims=True) * points - weights @ points
            points += step * push / weights.sum(1, keepdims=True)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def _unit(x: Tensor) -> Tensor:
    return rms_norm(x, eps=1e-12) * x.shape[-1] ** -0.5


class PrototypeHead(Module):
    """A classifier head that scores each class by the cosine between the input and that class's prototype.

    It maps (…, `features`) to (…, `classes`). The prototypes start far apart. Up to features + 1 of them are the
    corners of a regular simplex, and up to 2 · features are opposite pairs of orthogonal directions. More are pushed
    apart from random directions, and more than 2,048 stay random.

    Args:
        learned: Whether the prototypes are trained. By default they are fixed.
        scale: Multiplies the cosines.

    Methods:
        loss: The usual loss to train it with, which is `mn.cross_entropy`.
    """

    def __init__(self, features: int, classes: int, learned: bool = False, scale: float = 16.0) -> None:
        if not scale > 0:
            raise argument_error("PrototypeHead", f"scale must be above 0, not {scale}")
        points = _separated(
            integer("PrototypeHead", "classes", classes, 1), integer("PrototypeHead", "features", features, 1)
        )
        self.scale = scale
        self.prototypes = Parameter(points, decay=False) if learned else Buffer(points)

    def forward(self, x: Operand) -> Tensor:
        if (x := floats(x)).shape[-1:] != self.prototypes.shape[1:]:
            problem = f"the input's last axis must have {self.prototypes.shape[1]} features"
            raise shape_error("PrototypeHead", problem, x, self.prototypes)
        return _unit(x) @ (_unit(self.prototypes) * self.scale).T

    loss = staticmethod(losses.cross_entropy)

    def cosine_loss(self, scores: Operand, labels: Operand, ignore_index: int = -100) -> Tensor:
        """The mean of (1 − cos)² to the prototypes of the `labels`, given the head's result as `scores`.

        Labels that are `ignore_index` are skipped. Use this loss only with fixed prototypes. Nothing in it keeps
        learned ones apart, so they and all outputs collapse toward one direction, where the loss is 0 whatever the
        labels.
        """
        scores, op = floats(scores), "cosine_loss"
        classes = scores.shape[-1]
        labels = losses.class_labels(op, scores, checked(labels, Bounds(op, 0, classes, ignore_index)))
        errors = where(labels[..., None] == arange(classes), 1 - scores / self.scale, 0.0)
        return losses.mean_over(errors * errors, labels != ignore_index)
