"""`Trainer`, which takes one step at a time, and the checkpoint that holds its state."""

from .trainer import Trainer
