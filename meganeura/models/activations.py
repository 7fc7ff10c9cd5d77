"""Activation functions by their names in config.json."""

from collections.abc import Callable
from functools import partial

from ..formats.config import Config
from ..ops import Tensor
from ..ops.elementwise import gelu, relu, silu

Activation = Callable[[Tensor], Tensor]
_BY_NAME: dict[str, Activation] = {
    "relu": relu,
    "silu": silu,
    "swish": silu,
    "gelu": gelu,
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(gelu, approximate="tanh")),
}


def activation(config: Config, key: str, default: str) -> Activation:
    return _BY_NAME[config.choice(key, _BY_NAME, default)]
