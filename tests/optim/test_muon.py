import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import meganeura as mn
from meganeura import nn


def orthogonalised(matrix):
    """By the singular value decomposition, which shares no step with the matrix iteration."""
    u, values, vt = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return u * values @ vt


@pytest.mark.parametrize("shape", [(5, 12), (12, 5)])
@pytest.mark.slow_cases("gpu-shape0")
def test_steps_equal_the_formula_at_any_scale(shape, device, rng):
    expected = rng.standard_normal(shape)
    w, momentum = nn.Parameter(expected), 0
    optimizer = mn.Muon(0.1, momentum=0.5, weight_decay=0.2)
    trainer = mn.Trainer(lambda g: (g.T @ w * np.eye(shape[1])).sum(), optimizer=optimizer, device=device)
    for scale in 1e-5, 1, 1, 1e12:
        trainer.step(g := scale * rng.standard_normal(shape))
        momentum = 0.5 * momentum + g
        expected = expected * 0.98 - 0.1 * 0.2 * 12**0.5 * orthogonalised(g + 0.5 * momentum)
        assert_allclose(w.numpy(), expected, atol=1e-5)


def test_it_is_pytorchs_which_iterates_in_bfloat16(rng):
    start = rng.standard_normal((6, 16)).astype(np.float32)
    ours, theirs = nn.Parameter(start), torch.tensor(start, requires_grad=True)
    trainer = mn.Trainer(lambda x: mn.tanh(ours @ x).sum(), optimizer=mn.Muon(0.01), device="reference")
    optimizer = torch.optim.Muon([theirs], 0.01, 0.01, adjust_lr_fn="match_rms_adamw")
    for x in 0.3 * rng.standard_normal((4, 16, 20)).astype(np.float32):
        trainer.step(x)
        optimizer.zero_grad()
        torch.tanh(theirs @ torch.tensor(x)).sum().backward()
        optimizer.step()
    moved = theirs.detach().numpy() - start
    assert np.linalg.norm(ours.numpy() - start - moved) < 0.03 * np.linalg.norm(moved)


def with_momentum(model, batch, **settings):
    trainer = mn.Trainer(model, mn.cross_entropy, mn.Muon(**settings), "reference")
    trainer.step(*batch)
    return {name for name, x in model.named_parameters() if "momentum" in trainer._state.moments[x._variable]}


def test_only_the_weights_of_products_are_orthogonalised():
    tokens = [np.zeros((1, 4), int)] * 2
    layers = {"blocks.0.attention.qkv", "blocks.0.attention.proj", "blocks.0.up"}
    assert with_momentum(mn.models.GPT(5, 4, 8, 1, 2), tokens, exclude="*.down") == {f"{x}.weight" for x in layers}
    found = with_momentum(mn.models.MambaLM(5, 32, 1), tokens)
    assert found == {f"backbone.layers.0.mixer.{x}_proj.weight" for x in ("in", "x", "dt", "out")}
    convolutional = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten())
    assert with_momentum(convolutional, [np.ones((1, 2, 2, 2)), [0]]) == {"0.weight"}
