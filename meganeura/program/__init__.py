"""`compile`, and the programs that it returns."""

from .program import Program, compile

__all__ = ["Program", "compile"]
