"""The benchmark's models and batches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import meganeura as mn


@dataclass(frozen=True)
class Workload:
    build: Callable[[], mn.nn.Module]
    batch: Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]

    def model(self):
        mn.seed(0)
        return self.build()

    def batches(self):
        rng = np.random.default_rng(0)
        return [self.batch(rng) for _ in range(8)]

    def trainer(self, device, **options):
        return mn.Trainer(self.model(), mn.cross_entropy, mn.AdamW(), device=device, **options)


def mlp(nn):
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn(nn):
    features = [x for a, b in ((1, 32), (32, 64)) for x in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10))


def images(shape, rng):
    return rng.standard_normal((128, *shape), np.float32), rng.integers(0, 10, 128)


def tokens(vocabulary, shape, rng):
    return rng.integers(0, vocabulary, shape), rng.integers(0, vocabulary, shape)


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


# Vocabulary, context, width, layers, heads.
GPTS = {"gpt-s": (65, 64, 128, 4, 4), "gpt-m": (65, 256, 384, 6, 6)}


def gpt(name, batch):
    return Workload(
        partial(mn.models.GPT, *GPTS[name], approximate="tanh"), partial(tokens, 65, (batch, GPTS[name][1]))
    )


WORKLOADS = {
    "mlp": Workload(partial(mlp, mn.nn), partial(images, (784,))),
    "cnn": Workload(partial(cnn, mn.nn), partial(images, (1, 28, 28))),
    "gpt-s": gpt("gpt-s", batch=12),
    "gpt-m": gpt("gpt-m", batch=64),
    "mamba": Workload(partial(mn.models.MambaLM, 65), partial(tokens, 65, (8, 256))),
    "smollm2": Workload(Llama, partial(tokens, 49152, (1, 128))),
}
