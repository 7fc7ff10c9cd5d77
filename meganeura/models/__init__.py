"""Ready models, written on the public interface."""

from .gpt import GPT

__all__ = ["GPT"]
