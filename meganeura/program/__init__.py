"""Tracing, the pipeline from a graph to something that runs, and the views into it."""

from .program import Program, compile
from .report import Report
from .tracing import trace

__all__ = ["Program", "Report", "compile", "trace"]
