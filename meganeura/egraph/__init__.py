"""The optimizer: egglog grows the alternatives from `rewrites/*.egg`, and `extract.py` chooses among them.

`simplify` rewrites the graph, `partition` cuts long sums for the device, and `fuse` groups the ops into kernels.
"""

from .fuse import fuse
from .kernels import KernelGraph, unfused
from .partition import partition
from .simplify import simplify

__all__ = ["KernelGraph", "fuse", "partition", "simplify", "unfused"]
