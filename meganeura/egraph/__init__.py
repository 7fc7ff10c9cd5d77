"""The optimizer: egglog grows the alternatives from `rewrites/*.egg`, and `extract.py` chooses among them.

`recognise` and `simplify` rewrite the graph, `partition` cuts long sums for the device, and `fuse`
groups the ops into kernels.
"""

from .cost import Work, work
from .engine import Effort
from .fuse import fuse
from .kernels import KernelGraph, unfused
from .partition import partition
from .rules import RuleFile, read_rules
from .simplify import recognise, simplify

__all__ = [
    "Effort",
    "KernelGraph",
    "RuleFile",
    "Work",
    "fuse",
    "partition",
    "read_rules",
    "recognise",
    "simplify",
    "unfused",
    "work",
]
