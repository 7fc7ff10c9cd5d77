"""What the two back ends share in making source code: the expression renderer, and each archetype's geometry."""

from .archetypes import describe, render
from .expressions import Address, Writer

__all__ = ["Address", "Writer", "describe", "render"]
