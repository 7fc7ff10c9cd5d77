import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from safetensors.numpy import load_file

import meganeura as mn
from meganeura import nn


def linear(device="reference", **settings):
    """A weight that starts at 0, and a trainer whose batch is its gradient."""
    w = nn.Parameter(0.0)
    return w, mn.Trainer(lambda x: w * x, device=device, **{"optimizer": mn.SGD(1)} | settings)


def test_losses_stay_valid_for_thousands_of_steps(device):
    _, trainer = linear(device)
    losses = [trainer.step(1.0) for _ in range(2100)]
    assert [float(loss) for loss in losses[::-1]] == list(range(-2099, 1))


def test_a_loss_is_used_like_a_number():
    _, trainer = linear()
    zero, loss = trainer.step(-1.25), trainer.step(1.0)
    assert pickle.loads(pickle.dumps(loss)) == 1.25
    assert (f"{loss:.1f}", str(loss), round(loss, 1), int(loss), loss.item()) == ("1.2", "1.25", 1.2, 1, 1.25)
    assert (loss + 1, 2 * loss, sum([zero, loss]), np.mean([zero, loss])) == (2.25, 2.5, 1.25, 0.625)
    assert zero < loss and loss and not zero and np.isfinite(loss)


def test_the_batch_is_copied(device):
    w, trainer = linear(device)
    x = np.zeros((), np.float32)
    for i in range(10):
        x[...] = i
        trainer.step(x)
    assert w.numpy() == -45


def test_outputs_are_from_before_the_update(device):
    w = nn.Parameter([1.0, 2.0])
    trainer = mn.Trainer(
        lambda x: {"loss": (w * x).sum(), "w": w, "parts": {"x": x}}, optimizer=mn.SGD(1), device=device
    )
    with pytest.raises(mn.Error, match="before the first step"):
        _ = trainer.outputs
    trainer.step(x=[1.0, 1.0])
    first = trainer.outputs
    trainer.step(x=[2.0, 2.0])
    assert_equal(first, {"loss": 3, "w": [1, 2], "parts.x": [1, 1]})
    assert_equal(trainer.outputs, {"loss": 2, "w": [0, 1], "parts.x": [2, 2]})


def test_a_tied_weight_gets_one_update(device):
    w = nn.Parameter([[1, 2], [3, 4]])
    mn.Trainer(lambda: (w[0] @ w.T).sum(), optimizer=mn.SGD(1), device=device).step()
    assert_array_equal(w.numpy(), [[-4, -6], [2, 2]])


def test_a_graph_with_a_separate_loss():
    g = mn.Graph()
    w = g.parameter("w", [1.0])
    g.output("prediction", g.input("target", (1,)) * w)
    trainer = mn.Trainer(g, mn.mse_loss, mn.SGD(0.25), "reference")
    assert [float(trainer.step([1], [3.0])), float(trainer.step(target=[1], y=[3.0]))] == [4, 1]


class Guarded(nn.Module):
    def __init__(self):
        self.w, self.calls = nn.Parameter([1.0, 1.0]), nn.Buffer(0)

    def forward(self, x, offset):
        self.calls.assign(self.calls + 1)
        return {"loss": mn.sqrt(self.w * x).sum() + offset, "draw": mn.random.uniform()}


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_a_step_that_is_not_finite_changes_nothing(device, clip_norm, tmp_path):
    trainer = mn.Trainer(Guarded(), device=device, clip_norm=clip_norm)
    trainer.step([1.0, 4.0], 0.0)
    trainer.save(tmp_path / "before")
    # The last has a finite loss, and a gradient that is not.
    bad = [([1.0, np.nan], 0.0), ([np.inf, 1.0], 0.0), ([1.0, 1.0], -np.inf), ([1.0, 1.0], np.nan), ([0.0, 1.0], 0.0)]
    losses = [float(trainer.step(*batch)) for batch in bad]
    trainer.save(tmp_path / "after")
    assert np.isfinite(losses).tolist() == [False] * 4 + [True]
    assert_equal(load_file(tmp_path / "after"), load_file(tmp_path / "before"))
    assert (trainer.steps, trainer.skipped) == (6, 5)
    trainer.step([1.0, 4.0], 0.0)
    assert trainer.model.calls.numpy() == 2


def test_schedule_counts_attempts_and_bias_correction_updates(device):
    w, trainer = linear(device, optimizer=mn.Adam(lambda step: 10.0**step))
    for gradient in np.nan, 1.0, np.inf, 1.0:
        trainer.step(gradient)
    assert w.numpy() == pytest.approx(-1010, rel=1e-6)  # with a steady gradient, a corrected step is the rate


def test_draws_count_attempts(device):
    def draws(offsets):
        trainer = mn.Trainer(Guarded(), device=device)
        return [(trainer.step([1.0, 1.0], offset), float(trainer.outputs["draw"]))[1] for offset in offsets]

    assert draws([0.0, np.nan, 0.0]) == draws([0.0, 0.0, 0.0])
    assert len(set(draws([np.nan] * 3))) == 3


def test_forward_and_backward_share_a_fresh_dropout_mask(device):
    w = nn.Parameter(np.full(64, 10.0))

    def model():
        kept = mn.dropout(w, 0.5)
        return {"loss": kept.sum(), "kept": kept}

    trainer, masks = mn.Trainer(model, optimizer=mn.SGD(1), device=device), []
    for _ in range(2):
        trainer.step()
        masks.append(trainer.outputs["kept"] != 0)
    assert_array_equal(w.numpy(), 10 - 2 * np.sum(masks, 0))
    assert (masks[0] != masks[1]).any()


class Classifier(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(5, 3)

    def forward(self, ids, mask=None):
        return self.table(ids)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (([0, 5], [0, 0]), {}, "input 'ids' holds 5, outside the range 0 to 4"),
        (([0, 1], [-1, 0]), {}, "input 'target' holds -1, outside the range 0 to 2"),
        ((), {"ids": [0, 1], "labels": [0, 3]}, "input 'labels' holds 3, outside the range 0 to 2"),
    ],
)
def test_a_bad_input_index_raises_at_once(args, kwargs, message):
    trainer = mn.Trainer(Classifier(), mn.cross_entropy, device="reference")
    before = trainer.model.state_dict()
    with pytest.raises(mn.Error, match=message):
        trainer.step(*args, **kwargs)
    assert_equal(trainer.model.state_dict(), before)
    assert trainer.steps == 0


def test_a_slice_of_an_input_is_checked_at_once():
    model = Classifier()
    trainer = mn.Trainer(lambda text: mn.cross_entropy(model(text[:-1]), text[1:]), device="reference")
    trainer.step([4, 2, -100])
    with pytest.raises(mn.Error, match="input 'text' holds 4, outside the range 0 to 2"):
        trainer.step([0, 1, 4])


def test_a_bad_computed_index_skips_the_update_and_raises_at_the_next_read(device):
    w = nn.Parameter([10.0, 20.0, 30.0])
    trainer = mn.Trainer(lambda ids: w[ids * 2].sum(), optimizer=mn.SGD(1), device=device)
    losses = [trainer.step(ids) for ids in ([0, 1], [0, 10**6], [0, 0])]
    with pytest.raises(mn.Error, match=r"holds 2000000, outside the range -3 to 2 \(at .*test_trainer"):
        float(losses[2])
    assert_array_equal(w.numpy(), [7, 20, 29])
    assert (float(losses[0]), float(losses[2]), trainer.skipped) == (40, 18, 1)


def test_only_what_is_chosen_and_reached_is_trained_or_decayed():
    trained, left_out, frozen, target, compared, unused = weights = [nn.Parameter(1.0) for _ in range(6)]
    frozen.freeze()

    def model():
        return {"loss": trained * left_out * frozen * mn.stop_gradient(target) * (compared > 0), "other": unused * 2}

    chosen = (x for x in weights if x is not left_out)
    mn.Trainer(model, optimizer=mn.AdamW(0.1, weight_decay=0.1), device="reference", params=chosen).step()
    assert [float(x.numpy()) for x in weights] == [pytest.approx(0.89), 1, 1, 1, 1, 1]


def test_freezing_in_mid_training_equals_pytorch(device, rng):
    ours = [nn.Parameter(1.0), nn.Parameter(2.0)]
    theirs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (1.0, 2.0)]
    trainer = mn.Trainer(lambda x: ours[0] * ours[1] * x, optimizer=mn.AdamW(0.1), device=device)
    optimizer = torch.optim.AdamW(theirs, 0.1)
    for frozen in None, None, 0, 0, 0, None, 1, None, 0, None:
        for i in range(2):
            ours[i].freeze() if i == frozen else ours[i].unfreeze()
            theirs[i].requires_grad_(i != frozen)
        x = rng.uniform(0.5, 2)
        trainer.step(x)
        optimizer.zero_grad()
        (theirs[0] * theirs[1] * x).backward()
        optimizer.step()
        assert_allclose([x.numpy() for x in ours], [x.item() for x in theirs], rtol=1e-5)


def test_freezing_back_and_forth_compiles_nothing_new():
    a, b = nn.Parameter(1.0), nn.Parameter(1.0)
    trainer, programs = mn.Trainer(lambda: a * b, device="reference"), []
    for step in range(8):
        a.freeze() if step % 2 else a.unfreeze()
        trainer.step()
        programs.append(trainer._last)
    assert programs[6:] == programs[4:6]


def test_moments_are_shared_between_batch_shapes():
    w = nn.Parameter(0.0)
    trainer = mn.Trainer(lambda x: (w * x).mean(), optimizer=mn.SGD(1, momentum=0.5), device="reference")
    for size in 2, 3, 2:
        trainer.step(np.ones(size))
    assert w.numpy() == -(1 + 1.5 + 1.75)


@pytest.mark.parametrize(
    ("settings", "batch", "message"),
    [
        ({"loss": None}, 2, "Linear takes .x., but it got 2 by position.*pass loss="),
        ({"loss": None}, 1, r"one float, not float32 \(2, 2\)"),
        ({}, 1, "last array of a batch is the target"),
        ({}, 0, "the batch is empty"),
        ({"loss": "mse"}, 2, "loss must be a function"),
        ({"loss": lambda a, b: {"error": a.sum()}}, 2, "needs a loss, but got outputs 'error'"),
        ({"loss": lambda a, b: b.sum()}, 2, "the loss depends on none"),
        ({"optimizer": mn.AdamW}, 2, "optimizer must be one such as"),
        ({"clip_norm": 0}, 2, "clip_norm"),
        ({"clip_norm": "1"}, 2, "clip_norm"),
        ({"params": []}, 2, "not among params"),
        ({"params": ["weight"]}, 2, "params must be parameters"),
        ({"params": nn.ReLU()}, 2, "params must be parameters"),
    ],
)
def test_misuse_is_explained(settings, batch, message):
    with pytest.raises(mn.Error, match=message):
        mn.Trainer(nn.Linear(2, 2), device="reference", **{"loss": mn.mse_loss} | settings).step(*[np.eye(2)] * batch)
