"""Layers. Their arguments, parameter names and weight layouts are PyTorch's."""

from ..ops.state import Buffer, Parameter
from .adapter_files import load_lora, save_lora
from .blocks import Attention, SwiGLU
from .convolution import AvgPool2d, Conv1d, Conv2d, ConvTranspose2d, MaxPool2d
from .layers import GELU, Dropout, Embedding, Flatten, LeakyReLU, Linear, ReLU, Sigmoid, SiLU, Tanh
from .lora import add_lora, merge_lora
from .mamba import Mamba
from .module import Module, Sequential
from .normalization import BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from .prototypes import PrototypeHead

__all__ = [
    "GELU",
    "Attention",
    "AvgPool2d",
    "BatchNorm2d",
    "Buffer",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "Mamba",
    "MaxPool2d",
    "Module",
    "Parameter",
    "PrototypeHead",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SwiGLU",
    "Tanh",
    "add_lora",
    "load_lora",
    "merge_lora",
    "save_lora",
]
