"""Tracing, the pipeline from a graph to something that runs, and the views into it."""

from .profile import Profile
from .program import Program, compile
from .report import Report
from .tracing import trace

__all__ = ["Profile", "Program", "Report", "compile", "trace"]
