"""The front end: `Tensor`, `Graph` and the array functions, with each op's reference and lowering.

The functions check their arguments and build nodes. `reference.py` says what each op computes, and `lowering.py`
how a composite is made of primitives. docs/extending.md shows how to add an op.
"""

# `tensor` comes first: its operators and the function modules import each other.
from .tensor import Tensor

__all__ = ["Tensor"]
