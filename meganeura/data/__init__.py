"""Reading data into the arrays that `fit` takes."""

from .idx import read_idx
from .text import Characters, read_text, windows

__all__ = ["Characters", "read_idx", "read_text", "windows"]
