"""Kernels as source code, for a `Target`. Nothing here runs code or knows a run time."""

from .archetypes import Context
from .expressions import Address, Writer
from .tiling import Tiling, blocks_of, ceil_div, render, round_up, tiled
