"""Symbolic reverse mode. `differentiate` expands the `grad` nodes of a graph with the table in `derivatives.py`."""

from .reverse import differentiate

__all__ = ["differentiate"]
