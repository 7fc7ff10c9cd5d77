"""Ready models, and pretrained ones in Hugging Face's layout."""

from .gpt import GPT
from .loading import from_pretrained
from .mamba import MambaLM
from .tokenizer import load_tokenizer

__all__ = ["GPT", "MambaLM", "from_pretrained", "load_tokenizer"]
