import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional as F

import meganeura as mn
from meganeura.models import GPT
from tests.support import GPU


def torch_logits(weights, ids, layers, heads, approximate):
    def layer(function, name, x, *args):
        return function(x, *args, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    x = weights["tokens.weight"][ids] + weights["positions"][: ids.shape[1]]
    width = x.shape[-1:]
    for block in (f"blocks.{i}" for i in range(layers)):
        qkv = layer(F.linear, f"{block}.attention.qkv", layer(F.layer_norm, f"{block}.norm1", x, width))
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + layer(F.linear, f"{block}.attention.proj", mixed)
        hidden = layer(F.linear, f"{block}.up", layer(F.layer_norm, f"{block}.norm2", x, width))
        x = x + layer(F.linear, f"{block}.down", F.gelu(hidden, approximate=approximate))
    return layer(F.layer_norm, "norm", x, width) @ weights["tokens.weight"].T


@pytest.mark.parametrize(
    ("device", "bias", "approximate"), [("cpu", True, "tanh"), (GPU, False, "none"), ("reference", True, "none")]
)
@pytest.mark.slow_cases("gpu")
def test_logits_and_gradients_equal_pytorch(device, bias, approximate, rng):
    model = GPT(11, 6, width=8, layers=2, heads=2, bias=bias, approximate=approximate)
    model.load_state_dict({name: rng.normal(0, 0.5, x.shape) for name, x in model.state_dict().items()})
    ids, labels = rng.integers(11, size=(2, 3, 5))

    def run(ids, labels):
        logits = model(ids)
        return logits, mn.grad(mn.cross_entropy(logits, labels), model.parameters())

    logits, gradients = mn.compile(run, device)(ids, labels)
    weights = {name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in model.state_dict().items()}
    expected = torch_logits(weights, torch.tensor(ids), 2, 2, approximate)
    F.cross_entropy(expected.flatten(0, 1), torch.tensor(labels).flatten()).backward()
    assert_allclose(logits, expected.detach(), rtol=1e-4, atol=1e-5)
    for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
        assert_allclose(gradient, weight.grad, rtol=1e-4, atol=1e-6, err_msg=name)


def test_learns_a_text_and_continues_it():
    text = "abcacb" * 11  # the next letter depends on the last two
    characters = mn.data.Characters(text)
    model = GPT(len(characters), 6, width=16, layers=1, heads=2, dropout=0.05)
    data = mn.data.windows(characters.encode(text), 6)
    history = mn.fit(
        model, data, loss=mn.cross_entropy, optimizer=mn.AdamW(0.01), batch_size=12, steps=200, device="cpu"
    )
    assert history.loss[-1] < 0.2 < 1 < history.loss[0]  # only a window's first letter leaves a doubt
    for prompt in 2, 9:  # shorter and longer than the context
        ids = model.generate(characters.encode(text[:prompt]), 12, temperature=0, device="cpu")
        assert characters.decode(ids) == text[prompt : prompt + 12]


def test_sampling_follows_the_softmax_at_the_temperature():
    model = GPT(3, 1, width=4, layers=0, heads=1, bias=True)
    # With no gain, the last norm gives its bias whatever came before.
    logits = np.log([0.1, 0.3, 0.6]) / 2
    weights = {"norm.weight": np.zeros(4), "norm.bias": [*logits, 0], "tokens.weight": np.eye(3, 4)}
    model.load_state_dict(weights, strict=False)
    ids = model.generate([0], 1000, temperature=0.5, device="reference")
    assert_allclose(np.bincount(ids) / 1000, [0.1, 0.3, 0.6], atol=0.04)
    assert_array_equal(model.generate([0], 20, temperature=0.5, device="reference"), ids[:20])
    assert (model.generate([0], 20, temperature=0.5, seed=1, device="reference") != ids[:20]).any()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda model: mn.trace(model, np.zeros((1, 5), int)), "time at most 4"),
        (lambda model: mn.trace(model, np.zeros((1, 4))), "must be integers"),
        (lambda model: model.generate([], 1), "at least one token"),
        (lambda model: model.generate("abc", 1), "token id"),
        (lambda model: model.generate([0], 1, temperature=float("nan")), "temperature"),
        (lambda model: model.generate([0], -1, device="reference"), "count must be at least 0"),
        (lambda model: model.generate([7], 1, device="reference"), "holds 7, outside the range 0 to 2"),
    ],
)
def test_misuse_is_explained(attempt, message):
    with pytest.raises(mn.Error, match=message):
        attempt(GPT(3, 4, width=4, layers=1, heads=1))
