"""`compile`, and the programs that it returns."""

from .program import Program, compile
