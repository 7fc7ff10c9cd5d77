"""A training compiler. Only the names here and in `nn`, `data`, `models` and `random` are public."""

import importlib as _importlib
import typing as _typing

from .errors import Error
from .ops import Tensor, random
from .ops import habits as _habits
from .ops.attention import attention, rope
from .ops.conv import avg_pool2d, conv1d, conv2d, conv_transpose2d, max_pool2d, upsample
from .ops.elementwise import (
    abs,
    astype,
    ceil,
    clip,
    cos,
    erf,
    exp,
    expm1,
    floor,
    gelu,
    isfinite,
    isnan,
    leaky_relu,
    log,
    log1p,
    maximum,
    minimum,
    reciprocal,
    relu,
    round,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    softplus,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from .ops.indexing import one_hot, put, take, take_along_axis
from .ops.layout import broadcast_to, concat, expand_dims, flip, pad, reshape, split, squeeze, stack, transpose
from .ops.linalg import einsum, matmul
from .ops.losses import binary_cross_entropy, cross_entropy, l1_loss, mse_loss
from .ops.norms import group_norm, layer_norm, rms_norm
from .ops.random import dropout
from .ops.reductions import (
    all,
    any,
    argmax,
    cumsum,
    log_softmax,
    logsumexp,
    max,
    mean,
    min,
    norm,
    normalize,
    prod,
    softmax,
    std,
    sum,
    var,
)
from .ops.scan import ssm_scan
from .tracing.graph import Graph, grad, is_training, tap
from .version import __version__ as __version__

if _typing.TYPE_CHECKING:
    from . import data, models, nn
    from .interop.onnx import load_onnx
    from .nn.init import seed
    from .optim import SGD, Adam, AdamW, Muon, warmup_cosine
    from .program import Program, compile
    from .tracing.calls import trace
    from .train import Trainer
    from .train.fit import Callback, EarlyStopping, History, Run, load_weights
    from .train.fit.fit import fit

# These take as long to import as NumPy and all the above together, so they wait for their first use.
_LATER = {
    "data": [],
    "models": [],
    "nn": [],
    "nn.init": ["seed"],
    "interop.onnx": ["load_onnx"],
    "optim": ["SGD", "Adam", "AdamW", "Muon", "warmup_cosine"],
    "program": ["Program", "compile"],
    "tracing.calls": ["trace"],
    "train.fit": ["Callback", "EarlyStopping", "History", "Run", "fit", "load_weights"],
    "train": ["Trainer"],
}

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Callback",
    "EarlyStopping",
    "Error",
    "Graph",
    "History",
    "Muon",
    "Program",
    "Run",
    "Tensor",
    "Trainer",
    "abs",
    "all",
    "any",
    "argmax",
    "astype",
    "attention",
    "avg_pool2d",
    "binary_cross_entropy",
    "broadcast_to",
    "ceil",
    "clip",
    "compile",
    "concat",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "cos",
    "cross_entropy",
    "cumsum",
    "data",
    "dropout",
    "einsum",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "fit",
    "flip",
    "floor",
    "gelu",
    "grad",
    "group_norm",
    "is_training",
    "isfinite",
    "isnan",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "load_onnx",
    "load_weights",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "max_pool2d",
    "maximum",
    "mean",
    "min",
    "minimum",
    "models",
    "mse_loss",
    "nn",
    "norm",
    "normalize",
    "one_hot",
    "pad",
    "prod",
    "put",
    "random",
    "reciprocal",
    "relu",
    "reshape",
    "rms_norm",
    "rope",
    "round",
    "rsqrt",
    "seed",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "squeeze",
    "ssm_scan",
    "stack",
    "std",
    "stop_gradient",
    "sum",
    "take",
    "take_along_axis",
    "tanh",
    "tap",
    "trace",
    "transpose",
    "upsample",
    "var",
    "warmup_cosine",
    "where",
]

if not _typing.TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        for path, names in _LATER.items():
            if name == path or name in names:
                module = _importlib.import_module(f"{__name__}.{path}")
                return globals().setdefault(name, module if name == path else getattr(module, name))
        _habits.refuse(__name__, name, _habits.OF_FUNCTIONS)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
