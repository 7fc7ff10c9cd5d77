"""Faults of training and of files that other engines have had, on both devices, optimized and not.

Those of gradients are in passes/test_edges.py, and those of kernels in codegen/ and ops/test_scan.py.
"""

import ctypes
import gc
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import meganeura as mn
from meganeura import nn
from tests.train.fit.job import train


@pytest.fixture
def where(device, optimize):
    return {"device": device, "optimize": optimize}


def test_every_parameter_around_a_norm_and_of_merged_products_gets_its_gradient(where, rng):
    first, norm, heads = nn.Linear(5, 8), nn.LayerNorm(8), [nn.Linear(8, 8, bias=False) for _ in range(3)]
    parameters = nn.Sequential(first, norm, *heads).parameters()

    def gradients(x):
        h = norm(first(x))
        q, k, v = (head(h) for head in heads)
        return mn.grad((mn.tanh(q * k) * v).sum(), parameters)

    x = rng.normal(size=(4, 5))
    for found, expected in zip(mn.compile(gradients, **where)(x), mn.compile(gradients, "reference")(x), strict=True):
        assert abs(expected).min() > 0
        assert_allclose(found, expected, atol=2e-5 * abs(expected).max())


def test_accuracy_weighs_batches_by_their_examples_and_drops_none(where):
    w, scores = nn.Parameter(0.0), np.repeat([0.7, 0.8, 0.9], [256, 256, 10])
    history = mn.fit(
        lambda x: {"loss": w * w, "accuracy": x.mean()}, [scores], batch_size=256, validation=scores, **where
    )
    assert history.validation[0]["accuracy"] == pytest.approx(0.7529, abs=5e-5)


def test_a_run_stopped_in_its_second_epoch_resumes_with_the_same_bits(device, optimize_or_slow, tmp_path):
    settings = {"device": device, "optimize": optimize_or_slow, "validation": None}
    train(tmp_path, steps=7, **settings)
    resumed, whole = train(tmp_path, resume=True, **settings), train(None, **settings)
    assert_equal((resumed.loss, resumed.trainer.model.state_dict()), (whole.loss, whole.trainer.model.state_dict()))


@pytest.mark.parametrize(("gradient", "decay", "expected"), [(1.0, 0, [0.9, 0.9]), (0.0, 0.1, [0.99, 1])])
def test_adamws_first_step(gradient, decay, expected, where):
    weights = nn.Parameter(1.0), nn.Parameter(1.0, decay=False)
    mn.Trainer(lambda g: sum(weights) * g, optimizer=mn.AdamW(0.1, weight_decay=decay), **where).step(gradient)
    assert [w.numpy() for w in weights] == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow_cases("gpu-optimized")
def test_each_step_has_one_dropout_mask_even_when_it_is_computed_again(where):
    w, x = nn.Parameter(np.zeros(32)), np.ones((2000, 32))

    def model(x):
        h = x * mn.exp(w)
        for _ in range(6):
            h = mn.dropout(h @ np.eye(32), 0.25) ** 2 / 2
        return {"loss": h.mean(), "columns": h.mean(0)}

    def masks(**limit):
        """The loss is a multiple of exp(64 w), if both passes drop the same elements."""
        trainer, seen = mn.Trainer(model, optimizer=mn.SGD(1), seed=0, **where, **limit), []
        for _ in range(2):
            w._variable.write(np.zeros(32, np.float32))
            trainer.step(x)
            seen.append(trainer.outputs["columns"])
            assert_allclose(-w.numpy(), 2 * seen[-1], rtol=1e-4)
        assert (seen[0] != seen[1]).any()
        return trainer.report, seen

    free, expected = masks()
    tight, found = masks(memory_limit=free.peak_bytes - x.size * 4)
    assert tight.launches > free.launches
    assert_allclose(found, expected, rtol=1e-5)


def test_a_name_stays_text(where):
    name, g = 'a"b</script>*/ (x)', mn.Graph()
    g.output("loss", (g.parameter(name, 3.0) * g.input(name + "\n#error", ())) ** 2)
    trainer = mn.Trainer(g, optimizer=mn.SGD(0.25), **where)
    assert float(trainer.step(1.0)) == 9 and g.state_dict() == {name: 1.5}
    assert "script" not in trainer.dump(stage="source") and "b</script>" not in trainer.dump("html")
    assert json.dumps(name) in trainer.dump("json") and 'a\\"b' in trainer.dump("dot")


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # what the allocator keeps in reserve is no leak
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def gpu_objects():
    import wgpu

    return {name: x["count"] for name, x in wgpu.diagnostics.object_counts.get_dict().items()}


@pytest.mark.slow
@pytest.mark.linux
def test_memory_is_flat_over_ten_thousand_steps(where):
    trainer, batch = mn.Trainer(nn.Linear(16, 16), mn.mse_loss, **where), np.ones((2, 64, 16), np.float32)

    def after(count):
        for _ in range(count):
            loss = trainer.step(*batch)
        float(loss)
        return resident_bytes(), gpu_objects()

    # A driver's pools of commands grow for a while, and longer on a shared GPU. A leak would show in every stretch.
    stretches = itertools.pairwise(map(after, [2000, *[10_000] * 8]))
    assert any(late[0] - early[0] < 2**20 and late[1] == early[1] for early, late in stretches)


@pytest.mark.slow
@pytest.mark.linux
def test_memory_is_flat_over_a_hundred_programs(where):
    """Each holds 12 MiB."""
    marks = []
    for count in 20, 100:
        for _ in range(count):
            w = nn.Parameter(np.ones(2**20))
            assert mn.compile(lambda x: x * w, **where)(np.ones(2**20))[-1] == 1  # noqa: B023
        marks.append((resident_bytes(), gpu_objects()))
    assert marks[1][0] - marks[0][0] < 2**26 and marks[1][1] == marks[0][1]
