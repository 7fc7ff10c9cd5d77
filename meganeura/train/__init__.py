"""Training: `Trainer` takes one step at a time, and `fit` runs the loop."""

from .fit import History, fit
from .trainer import Trainer

__all__ = ["History", "Trainer", "fit"]
