"""Optimizers and learning-rate schedules. An update is graph code, so it needs no kernel of its own on any device."""

from .muon import Muon
from .optimizers import SGD, Adam, AdamW, Optimizer
from .schedules import warmup_cosine
