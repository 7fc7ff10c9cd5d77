"""The optimizer: egglog grows the alternatives from `rewrites/*.egg`, and `extract.py` chooses among them.

`recognise` and `simplify` rewrite the graph, `partition` cuts long sums for the device, and `fuse`
groups the ops into kernels.
"""

from .fuse import fuse
from .kernels import KernelGraph, unfused
from .partition import partition
from .simplify import recognise, simplify

__all__ = ["KernelGraph", "fuse", "partition", "recognise", "simplify", "unfused"]
