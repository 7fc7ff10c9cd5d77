"""`mn.models.GPT` in bare arithmetic, with no call of a softmax, a norm, GELU, attention or a loss."""

import numpy as np

import meganeura as mn


def layer_norm(x, gain):
    centered = x - x.mean(-1, keepdims=True)
    return centered / mn.sqrt((centered**2).mean(-1, keepdims=True) + 1e-5) * gain


def softmax(x):
    weights = mn.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def gelu(x):
    return 0.5 * x * (1 + mn.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def attention(q, k, v):
    time, width = q.shape[-2:]
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(width)
    return softmax(mn.where(np.tril(np.ones((time, time), bool)), scores, -np.inf)) @ v


def cross_entropy(logits, labels):
    probabilities = softmax(logits.reshape(labels.size, -1))
    return -mn.log(probabilities[np.arange(labels.size), labels.reshape(-1)]).mean()


class BareGPT(mn.nn.Module):
    def __init__(self, gpt):
        """It takes the weights of a GPT without biases."""
        self.gpt = gpt

    def forward(self, ids):
        x = self.gpt.tokens.weight[ids] + self.gpt.positions
        for block in self.gpt.blocks:
            qkv = layer_norm(x, block.norm1.weight) @ block.attention.qkv.weight.T
            q, k, v = (
                t.reshape(*ids.shape, -1, block.attention.head_width).swapaxes(1, 2) for t in mn.split(qkv, 3, -1)
            )
            x = x + attention(q, k, v).swapaxes(1, 2).reshape(x.shape) @ block.attention.proj.weight.T
            x = x + gelu(layer_norm(x, block.norm2.weight) @ block.up.weight.T) @ block.down.weight.T
        return layer_norm(x, self.gpt.norm.weight) @ self.gpt.tokens.weight.T
