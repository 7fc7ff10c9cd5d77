"""The benchmark's models, each in meganeura and in PyTorch with the same parameter names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import meganeura as mn

from .mamba import TorchMamba


@dataclass(frozen=True)
class Workload:
    ours: Callable[[], mn.nn.Module]
    theirs: Callable[[], torch.nn.Module]
    batch: Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]


def mlp(nn):
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn(nn):
    features = [x for a, b in ((1, 32), (32, 64)) for x in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10))


def images(shape, rng):
    return rng.standard_normal((128, *shape), np.float32), rng.integers(0, 10, 128)


def tokens(vocabulary, shape, rng):
    return rng.integers(0, vocabulary, shape), rng.integers(0, vocabulary, shape)


class TorchAttention(torch.nn.Module):
    def __init__(self, width, heads, kv_heads, rope_base=None):
        super().__init__()
        self.head_width, self.rope_base = width // heads, rope_base
        self.sizes = [width, *[kv_heads * self.head_width] * 2]
        self.qkv = torch.nn.Linear(width, sum(self.sizes), bias=False)
        self.proj = torch.nn.Linear(width, width, bias=False)

    def forward(self, x):
        q, k, v = (t.unflatten(2, (-1, self.head_width)).transpose(1, 2) for t in self.qkv(x).split(self.sizes, 2))
        if self.rope_base:
            steps = torch.arange(0, self.head_width, 2, device=x.device) / self.head_width
            angles = (torch.arange(x.shape[1], device=x.device)[:, None] * self.rope_base**-steps).repeat(1, 2)
            cos, sin, half = angles.cos(), angles.sin(), self.head_width // 2
            q, k = (t * cos + torch.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (q, k))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
        return self.proj(y.transpose(1, 2).flatten(2))


class TorchGPT(torch.nn.Module):
    def __init__(self, vocabulary, context, width, layers, heads):
        super().__init__()
        nn = torch.nn

        def block():
            norms = {name: nn.LayerNorm(width, bias=False) for name in ("norm1", "norm2")}
            up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
            return nn.ModuleDict({**norms, "attention": TorchAttention(width, heads, heads), "up": up, "down": down})

        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(context, width))
        self.blocks, self.norm = nn.ModuleList(block() for _ in range(layers)), nn.LayerNorm(width, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions
        for block in self.blocks:
            x = x + block.attention(block.norm1(x))
            x = x + block.down(F.gelu(block.up(block.norm2(x)), approximate="tanh"))
        return self.norm(x) @ self.tokens.weight.T


class Llama(mn.nn.Module):
    """By default in the shape of SmolLM2-135M."""

    def __init__(self, vocabulary=49152, width=576, hidden=1536, layers=30, heads=9, kv_heads=3):
        nn = mn.nn
        self.tokens, self.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width, 1e-5)
        self.tokens.load_state_dict({"weight": self.tokens.weight.numpy() * 0.02})
        self.blocks = [
            {
                "norm1": nn.RMSNorm(width, 1e-5),
                "attention": nn.Attention(width, heads, kv_heads, causal=True, rope_base=1e5, bias=False),
                "norm2": nn.RMSNorm(width, 1e-5),
                "mlp": nn.SwiGLU(width, hidden),
            }
            for _ in range(layers)
        ]

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = x + block["attention"](block["norm1"](x))
            x = x + block["mlp"](block["norm2"](x))
        return self.norm(x) @ self.tokens.weight.T


class TorchLlama(torch.nn.Module):
    def __init__(self, vocabulary=49152, width=576, hidden=1536, layers=30, heads=9, kv_heads=3):
        super().__init__()
        nn = torch.nn

        def block():
            sizes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
            mlp = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
            norms = {name: nn.RMSNorm(width, 1e-5) for name in ("norm1", "norm2")}
            return nn.ModuleDict({**norms, "attention": TorchAttention(width, heads, kv_heads, 1e5), "mlp": mlp})

        self.tokens, self.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width, 1e-5)
        self.blocks = nn.ModuleList(block() for _ in range(layers))

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = x + block.attention(block.norm1(x))
            h = block.norm2(x)
            x = x + block.mlp.down_proj(F.silu(block.mlp.gate_proj(h)) * block.mlp.up_proj(h))
        return self.norm(x) @ self.tokens.weight.T


def gpt(batch, context, width, layers, heads):
    sizes = 65, context, width, layers, heads
    ours = partial(mn.models.GPT, *sizes, approximate="tanh")
    return Workload(ours, partial(TorchGPT, *sizes), partial(tokens, 65, (batch, context)))


WORKLOADS = {
    "mlp": Workload(partial(mlp, mn.nn), partial(mlp, torch.nn), partial(images, (784,))),
    "cnn": Workload(partial(cnn, mn.nn), partial(cnn, torch.nn), partial(images, (1, 28, 28))),
    "gpt-s": gpt(batch=12, context=64, width=128, layers=4, heads=4),
    "gpt-m": gpt(batch=64, context=256, width=384, layers=6, heads=6),
    "mamba": Workload(partial(mn.models.MambaLM, 65), partial(TorchMamba, 65), partial(tokens, 65, (8, 256))),
    "smollm2": Workload(Llama, TorchLlama, partial(tokens, 49152, (1, 128))),
}
