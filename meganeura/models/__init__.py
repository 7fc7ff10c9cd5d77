"""Ready models, written on the public interface."""

from .gpt import GPT
from .mamba import MambaLM

__all__ = ["GPT", "MambaLM"]
