"""NVIDIA's cards: generated Triton, compiled ahead of time and launched as one CUDA graph."""

from .backend import Cuda, shared_card
from .driver import LEAST_CAPABILITY, cards, has_card
