"""What the two back ends share in making source code: the expression renderer, and each archetype's geometry."""

from .archetypes import Context, ceil_div, describe, render
from .expressions import Address, Writer

__all__ = ["Address", "Context", "Writer", "ceil_div", "describe", "render"]
