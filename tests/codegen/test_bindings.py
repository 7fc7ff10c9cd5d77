"""No dispatch binds a byte twice, or more buffers than the adapter has."""

from itertools import combinations

import numpy as np
import pytest
import wgpu

import meganeura as mn
from meganeura import nn
from meganeura.runtime.wgpu.backend import DEFAULT_LIMITS, Gpu
from tests.ops.test_scan import gated, operands
from tests.support import against_reference, assert_close, plan_of


@pytest.fixture(scope="module")
def least():
    return Gpu(DEFAULT_LIMITS)


@pytest.fixture(autouse=True)
def no_overlap(monkeypatch):
    """Checks each bind group as WebGPU asks and wgpu does not."""
    create, seen = wgpu.backends.wgpu_native.GPUDevice.create_bind_group, []

    def checked(device, *, entries, **others):
        ranges = [{"offset": 0, "size": np.inf} | x["resource"] for x in entries]
        seen.append([(x["buffer"], x["offset"], x["offset"] + x["size"]) for x in ranges])
        for (a, a_start, a_end), (b, b_start, b_end) in combinations(seen[-1], 2):
            assert a is not b or a_end <= b_start or b_end <= a_start, "two bindings overlap"
        return create(device, entries=entries, **others)

    monkeypatch.setattr(wgpu.backends.wgpu_native.GPUDevice, "create_bind_group", checked)
    yield
    assert seen


class Recurrent(nn.Module):
    def __init__(self):
        self.tokens, self.lstm, self.head = nn.Embedding(11, 8), nn.LSTM(8, 8), nn.Linear(8, 11)

    def forward(self, ids):
        return self.head(self.lstm(self.tokens(ids))[0])


def convolutional():
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 11))


TOKENS = np.random.default_rng(0).integers(0, 11, (2, 2, 20))
IMAGES = np.random.default_rng(0).normal(size=(20, 1, 8, 8)), TOKENS[0, 0]
MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.LayerNorm(32), nn.Linear(32, 11)), IMAGES),
    "cnn": (convolutional, IMAGES),
    "gpt": (lambda: mn.models.GPT(11, 20, 32, 1, 2), TOKENS),
    "mamba": (lambda: mn.models.MambaLM(11, width=8, layers=1, d_state=4), TOKENS),
    "lstm": (Recurrent, TOKENS),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow_cases("cnn", "gpt", "mamba", "lstm")
def test_training_steps(name, least, optimize_or_slow):
    (build, batch), losses = MODELS[name], []
    for device in ("reference", least):
        mn.seed(0)
        trainer = mn.Trainer(build(), mn.cross_entropy, mn.AdamW(0.01), device, optimize_or_slow, clip_norm=1)
        losses.append([float(trainer.step(*batch)) for _ in range(3)])
    assert_close(losses[1], losses[0], 1e-4)
    assert not trainer.report.on_cpu


@pytest.mark.parametrize("pairs", [2, 12])
@pytest.mark.slow_cases("12")
def test_vectors_and_scalars_that_alternate_in_memory(pairs, least, rng):
    def function(*xs):
        return [mn.softmax(x) if x.ndim > 1 else x * 2 for x in xs]

    arrays = [rng.normal(size=shape) for shape in [(2, 32), 5] * pairs]
    program = against_reference(function, arrays, least)
    assert program.report.dispatches == (1 if pairs == 2 else 2)
    assert all("load_vector" in x.code for x in program._last.executable.launchers[0].codes if "max" in x.code)


def test_integers_and_floats_are_read_from_between_vectors(least, rng):
    def function(*xs):
        return [mn.softmax(x) for x in xs[::3]], [x + 1 for x in xs[1::3]], [x * 2 for x in xs[2::3]]

    integers = np.array([0, 1, -2, 0x7F800001, -(2**31)], np.int32)  # as floats, some are subnormal or NaN
    arrays = [x for _ in range(4) for x in (rng.normal(size=(2, 32)), integers, rng.normal(size=7))]
    program = against_reference(lambda *xs: [x for group in function(*xs) for x in group], arrays, least)
    assert program.report.dispatches == 1


def test_a_loop_that_is_given_one_tensor_in_two_shapes(least, rng):
    def function(x, w):
        column = w.T
        return mn.scan(lambda h, row: (h, mn.where(row > 0, w, column)), 0.0, x)[1]

    against_reference(function, [rng.normal(size=(3, 4, 4)), rng.normal(size=(1, 4))], least, optimize=False)


@pytest.mark.slow
def test_a_scan_with_every_operand(least, optimize, rng):
    arrays = [*operands(rng, 2, 19, 5, 3), rng.normal(size=(2, 19, 5))]
    program = against_reference(gated, arrays, least, optimize)
    assert not program.report.on_cpu and max(len(x.slots) for x in plan_of(program).launches) <= 8


@pytest.mark.slow
def test_a_scan_inside_a_loop(least, optimize, rng):
    def function(x, delta, a, b, c, d, h0):
        def step(h, _):
            y, h = mn.ssm_scan(x, delta, a, b, c, d, h, return_state=True)
            return h, y

        ys = mn.scan(step, h0, np.arange(3))[1]
        return ys, *mn.grad((ys * ys).sum(), [x, delta, a, b, c, d, h0])

    against_reference(function, operands(rng, 2, 5, 4, 3), least, optimize)
