"""Large logits are never stored whole. Here "large" is more than 1,200 elements."""

from dataclasses import replace

import numpy as np
import pytest

import meganeura as mn
from meganeura.runtime import open_device
from tests.egraph.rule_files import SLAB_RULES
from tests.support import GPU, assert_close, assert_same_bits, plan_of

BATCH, TIME, WIDTH, CLASSES = 3, 14, 8, 80  # 42 rows, of which a slab has 14
LOGITS = BATCH * (TIME - 1) * CLASSES
ce = mn.cross_entropy


def by_hand(x, w, b, y):
    z = x.reshape(-1, WIDTH) @ w.T
    e = mn.exp(z - z.max(-1, keepdims=True))
    return -mn.log(e / e.sum(-1, keepdims=True))[np.arange(len(z)), y.reshape(-1)].mean()


def distilled(x, w, b, y):
    teacher = mn.stop_gradient(mn.softmax(mn.sin(x) @ w.T))
    return -(teacher * mn.log_softmax(x @ w.T / 2)).sum() / y.size


def with_accuracy(x, w, b, y):
    z = x @ w.T
    return ce(z, y) + (z.argmax(-1) == y).mean() + mn.stop_gradient(z).max()


HEADS = {
    "plain": lambda x, w, b, y: ce(x @ w.T, y),
    "capped": lambda x, w, b, y: ce(3 * mn.tanh((x @ w.T + b) / 3), y, label_smoothing=0.1),
    "by hand": by_hand,
    "other layout": lambda x, w, b, y: ce(x @ w.reshape(WIDTH, CLASSES), y),
    "flipped input": lambda x, w, b, y: ce(x.reshape(WIDTH, -1).T @ w.T, y.reshape(-1)),
    "einsum": lambda x, w, b, y: ce(mn.einsum("btd,vd->btv", x, w), y),
    "ignored": lambda x, w, b, y: ce(x @ w.T, mn.where(y % 3 == 0, -100, y)),
    "masked": lambda x, w, b, y: ce(mn.where(np.arange(CLASSES) % 9 == 8, -np.inf, x @ w.T), y % 8),
    "shifted": lambda x, w, b, y: ce(mn.tanh(x @ w.T + b)[:, :-1], y[:, 1:]),
    "z-loss": lambda x, w, b, y: ce(x @ w.T, y) + 0.1 * (mn.logsumexp(x @ w.T, -1) ** 2).mean(),
    "penalty": lambda x, w, b, y: ce(x @ w.T, y) + ((x @ w.T) ** 2).mean(),
    "distilled": distilled,
    "accuracy": with_accuracy,
    "two heads": lambda x, w, b, y: ce(x @ w.T, y) * ce(mn.cos(x) @ w.T, y),
    "perplexity": lambda x, w, b, y: mn.exp(ce(x @ w.T + b, y) / 4),
    "per sequence": lambda x, w, b, y: mn.softplus(-ce(x @ w.T, y, reduction="none").sum(1) @ np.arange(-1.0, 2) / 9),
}


@pytest.fixture
def arrays(rng):
    shapes = (BATCH, TIME, WIDTH), (CLASSES, WIDTH), CLASSES
    return [*(rng.normal(size=shape) for shape in shapes), rng.integers(0, CLASSES, (BATCH, TIME))]


@pytest.fixture
def small(monkeypatch):
    def device(name, size=1200):
        opened = open_device(name)
        unpacked = replace(opened.target, small_seconds=0)  # as kernels of the real size are
        monkeypatch.setattr(opened, "target", replace(unpacked, max_logits_bytes=4 * size))
        return opened

    return device


def with_gradients(head):
    return lambda x, w, b, y: [loss := head(x, w, b, y), *mn.grad(loss, [x, w, b])]


def checked(function, arrays, device, tolerance=2e-5, **settings):
    program = mn.compile(function, device, **settings)
    for found, expected in zip(program(*arrays), mn.compile(function, "reference")(*arrays), strict=True):
        assert_close(found, expected, tolerance)
    return program


def largest(program):
    return max(x.size for launch in plan_of(program).launches for x in launch.fused.writes)


def most_alive(program, least):
    """The most tensors of at least that size that wait for a reader at one time."""
    alive, most = set(), 0
    for launch in reversed(plan_of(program).launches):
        alive = alive - set(launch.fused.writes) | {x for x in launch.fused.reads if x.size >= least and not x.op.given}
        most = max(most, len(alive))
    return most


def test_heads(arrays, small, subtests):
    """A slab is dropped before the next is made, even where its gradient must wait for the whole loss."""
    fired = set()
    for name, head in HEADS.items():
        with subtests.test(name):
            program = checked(with_gradients(head), arrays, small("cpu"))
            assert largest(program) < LOGITS / 2 and most_alive(program, 1000) <= 3
            fired |= set(program.report.rules_fired)
    assert fired >= {name for name in SLAB_RULES if not name.startswith("note-")}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.slow_cases(*list(HEADS)[1:])
def test_on_a_gpu(name, arrays, small):
    assert largest(checked(with_gradients(HEADS[name]), arrays, small(GPU))) < LOGITS / 2


@pytest.mark.parametrize("name", ["capped", "perplexity"])
def test_on_tensor_cores(name, arrays, small, cuda):
    program = checked(with_gradients(HEADS[name]), arrays, small(cuda), 0.02, precision="bfloat16")
    assert largest(program) < LOGITS / 2


@pytest.mark.parametrize("size", [10, 300, 2000])
@pytest.mark.slow_cases("10")
def test_any_number_of_slabs_adds_to_one_total(size, arrays, small):
    program = checked(with_gradients(HEADS["plain"]), arrays, small("cpu", size))
    shares = [x for launch in plan_of(program).launches for x in launch.fused.writes if x.shape == (CLASSES, WIDTH)]
    assert len(shares) == -(-BATCH * TIME // max(1, size // CLASSES)) and most_alive(program, CLASSES * WIDTH) <= 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b, y: [x @ w.T, *with_gradients(HEADS["plain"])(x, w, b, y)],
        with_gradients(lambda x, w, b, y: ce(mn.cumsum(x @ w.T, 1), y)),
        with_gradients(lambda x, w, b, y: (mn.relu(x @ w.T) @ w).sum()),
    ],
    ids=["returned", "rows mixed", "no softmax"],
)
def test_what_is_needed_whole_is_made_once(function, arrays, small):
    program = checked(function, arrays, small("cpu"))
    assert not any("slab-of-product" in x.rules for launch in plan_of(program).launches for x in launch.fused.members)


def test_training_with_a_tied_head_and_a_memory_limit(small, rng):
    ids, losses = rng.integers(0, CLASSES, (4, 17)), []

    def train(device, **settings):
        mn.seed(0)
        trainer = mn.Trainer(mn.models.GPT(CLASSES, 16, 8, 2, 1), ce, mn.SGD(0.5), device, **settings)
        losses.append(np.array([float(trainer.step(ids[:, :-1], ids[:, 1:])) for _ in range(3)]))
        return trainer.report

    train("reference")
    assert train(small("cpu"), memory_limit=int(0.9 * train(small("cpu")).peak_bytes)).rules_fired["slab-of-product"]
    assert_close(losses[1], losses[0])
    assert_same_bits(losses[1:2], losses[2:])


@pytest.mark.slow
def test_at_full_size(rng):
    """1.1 GiB of soft-capped logits."""
    x, w, y = rng.normal(size=(9000, 8)), rng.normal(size=(2**15, 8)), rng.integers(0, 2**15, 9000)

    def function(x, w, y):
        return mn.grad(ce(5 * mn.tanh(x @ w.T / 5), y, reduction="sum"), [x])

    program = mn.compile(function, "cpu")
    [found] = program(x, w, y)
    assert largest(program) <= 2**28
    [expected] = mn.compile(function, "reference")(x[::500], w, y[::500])
    assert_close(found[::500], expected)
