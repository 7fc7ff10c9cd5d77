"""The CPU: generated C, built for this processor and run with one native call."""

from .backend import Cpu
from .compiler import find_compiler, why_no_compiler
