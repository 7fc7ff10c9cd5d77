import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import meganeura as mn
from meganeura import nn
from tests.support import GPU

SCHEDULE = mn.warmup_cosine(0.1, 2, 6, 0.01)
# The optimizer's name, its settings, and clip_norm.
CASES = {
    "sgd": ("SGD", {"lr": 0.1}, None),
    "momentum": ("SGD", {"lr": SCHEDULE, "momentum": 0.9, "weight_decay": 0.1}, 1.0),
    "nesterov": ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}, None),
    "adam": ("Adam", {"lr": 0.05, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}, None),
    "adamw": ("AdamW", {"lr": SCHEDULE, "weight_decay": 0.2}, 1.0),
}


def given_gradient(optimizer, device, value, decay=True, **settings):
    """A weight, and a trainer whose batch is that weight's gradient."""
    g = mn.Graph()
    w = g.parameter("w", value, decay)
    g.output("loss", (w * g.input("g", w.shape)).sum())
    return w, mn.Trainer(g, optimizer=optimizer, device=device, **settings)


def moments(trainer, folder):
    trainer.save(folder / "state")
    return load_file(folder / "state")


@pytest.mark.parametrize("device", ["cpu", GPU, "reference"])
@pytest.mark.parametrize("case", CASES)
def test_steps_equal_pytorch(case, device, rng):
    name, settings, clip_norm = CASES[case]
    start = rng.standard_normal((2, 5)).astype(np.float32)
    w, b = nn.Parameter(start[0]), nn.Parameter(start[1], decay=False)
    trainer = mn.Trainer(
        lambda x: ((w * x + b) ** 2).sum() * x[0] ** 2,
        optimizer=getattr(mn, name)(**settings),
        device=device,
        clip_norm=clip_norm,
    )
    tw, tb = (torch.tensor(row, dtype=torch.float64, requires_grad=True) for row in start)
    theirs = getattr(torch.optim, name)([{"params": [tw]}, {"params": [tb], "weight_decay": 0}], **settings | {"lr": 1})
    for step, first in enumerate([1, 0.1, 0.7, 0.05, 1, 0.2, 0.9, 0.5]):  # some steps are clipped, and some are not
        x = np.float32([first, *rng.standard_normal(4)])
        for group in theirs.param_groups:
            group["lr"] = settings["lr"](step) if callable(settings["lr"]) else settings["lr"]
        theirs.zero_grad()
        loss = ((tw * torch.tensor(x) + tb) ** 2).sum() * float(x[0]) ** 2
        loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_([tw, tb], clip_norm)
        theirs.step()
        assert float(trainer.step(x)) == pytest.approx(loss.item(), rel=1e-5)
        assert_allclose([w.numpy(), b.numpy()], torch.stack([tw, tb]).detach(), rtol=1e-5, atol=1e-6)


def test_adamw_without_bias_correction(device, optimize, tmp_path):
    w, trainer = given_gradient(mn.AdamW(bias_correction=False), device, [1, 2], optimize=optimize)
    trainer.step([0.1, 0.2])
    assert_allclose(w.numpy(), [0.9968277, 1.9968177], rtol=2e-7)
    assert_allclose(moments(trainer, tmp_path)["m/w"], [0.01, 0.02], rtol=1e-6)
    assert_allclose(moments(trainer, tmp_path)["v/w"], [1e-5, 4e-5], rtol=1e-6)


@pytest.mark.parametrize(
    ("gradient", "weight_decay", "decay", "expected"), [(1, 0, True, 0.9), (0, 0.1, True, 0.99), (0, 0.1, False, 1)]
)
def test_first_adamw_step(device, optimize, gradient, weight_decay, decay, expected):
    w, trainer = given_gradient(mn.AdamW(0.1, weight_decay=weight_decay), device, [1, 1], decay, optimize=optimize)
    trainer.step([gradient] * 2)
    assert_allclose(w.numpy(), expected, rtol=2e-7)


def test_moments_flush_to_zero(device, tmp_path):
    _, trainer = given_gradient(mn.Adam(betas=(0.5, 0.5)), device, [1, 1, 1, 1])
    trainer.step([2.0**-124, -(2.0**-123), 2.0**-62, 2.0**-61])
    trainer.step([0, 0, 0, 0])
    assert_array_equal(moments(trainer, tmp_path)["m/w"], [0, -(2.0**-125), 2.0**-64, 2.0**-63])
    assert_array_equal(moments(trainer, tmp_path)["v/w"], [0, 0, 0, 2.0**-124])


def test_layers_exempt_biases_and_gains_from_decay():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    before = model.state_dict()
    optimizer = mn.AdamW(0.1, weight_decay=0.1)
    mn.Trainer(lambda x: model(x).sum() * 0, optimizer=optimizer, device="reference").step(np.eye(2))
    for name, value in model.state_dict().items():
        assert_allclose(value, before[name] * (0.99 if name == "0.weight" else 1), rtol=1e-6)


def test_rate_can_be_replaced_between_steps():
    w, trainer = given_gradient(mn.SGD(1), "reference", [0])
    trainer.step([1])
    trainer.optimizer.lr = 0.5
    trainer.step([1])
    assert w.numpy() == -1.5


def test_one_optimizer_keeps_no_state_between_trainers():
    optimizer = mn.SGD(1, momentum=0.5)
    for _ in range(2):
        w, trainer = given_gradient(optimizer, "reference", [0])
        trainer.step([1])
        trainer.step([1])
        assert w.numpy() == -2.5


def test_warmup_cosine():
    rates = [SCHEDULE(step) for step in (0, 1, 2, 3, 4, 6, 100)]
    assert rates == pytest.approx([0.05, 0.1, 0.1, 0.01 + 0.09 * (2 + 2**0.5) / 4, 0.055, 0.01, 0.01])
    assert [mn.warmup_cosine(1, 0, 2)(step) for step in range(3)] == pytest.approx([1, 0.5, 0])
    assert [mn.warmup_cosine(1, 2, 2)(step) for step in range(3)] == [0.5, 1, 0]


@pytest.mark.parametrize("rate", [float("nan"), -1, None])
def test_bad_scheduled_rate_stops_before_the_step(rate):
    w, trainer = given_gradient(mn.SGD(lambda step: rate), "reference", [0])
    with pytest.raises(mn.Error, match="learning rate at step 0"):
        trainer.step([1])
    assert (w.numpy(), trainer.steps) == (0, 0)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mn.SGD(-1), "lr must be at least 0"),
        (lambda: mn.SGD("1e-3"), "lr must be a number"),
        (lambda: mn.AdamW(nn.Linear(1, 1).parameters()), r"Trainer\(params=\)"),
        (lambda: mn.Adam(betas=(0.9, 1)), r"betas\[1\].*below 1"),
        (lambda: mn.Adam(betas=0.9), "two numbers"),
        (lambda: mn.AdamW(weight_decay=float("inf")), "weight_decay.*finite"),
        (lambda: mn.warmup_cosine(1, 10, 5), "warmup must be from 0 to total=5"),
    ],
)
def test_bad_settings(attempt, message):
    with pytest.raises(mn.Error, match=message):
        attempt()


@pytest.mark.parametrize("optimizer", [mn.SGD, mn.Adam, mn.AdamW, mn.Muon])
@pytest.mark.parametrize("settings", [{}, {"lr": 0.1}])
def test_parameters_given_as_in_pytorch_are_sent_to_the_trainer(optimizer, settings):
    with pytest.raises(mn.Error, match=r"parameters go to Trainer\(params=\)"):
        optimizer(mn.nn.Linear(2, 2).parameters(), **settings)
