"""A dense layer with SiLU written out, as something small for `meganeura dump` to show."""

import meganeura as mn


def layer(x, w, b):
    h = x @ w + b
    return h / (1 + mn.exp(-h))
