"""`memory_limit=` computes values again instead of keeping them."""

import re

import numpy as np
import pytest
import torch

import meganeura as mn
from meganeura import nn
from meganeura.runtime.cpu.backend import CPU_TARGET
from meganeura.schedule import schedule
from tests.egraph.random_graphs import random_graph
from tests.schedule.invariants import check_schedule, planned
from tests.support import GPU, archetypes, assert_same_bits, schedule_of


class Deep(nn.Module):
    """Its activations are far larger than its weights."""

    def __init__(self, dropout=0.0, norm=False):
        self.layers, self.dropout = [nn.Linear(8, 8) for _ in range(8)], dropout
        self.norms = [nn.BatchNorm2d(8) for _ in self.layers] if norm else []

    def forward(self, x):
        for i, layer in enumerate(self.layers):
            x = mn.dropout(
                mn.tanh(self.norms[i](layer(x)[..., None, None])[..., 0, 0] if self.norms else layer(x)), self.dropout
            )
        return x


BATCH = np.random.default_rng(0).normal(size=(2, 1024, 8))


def train(build, batch, loss=mn.mse_loss, **arguments):
    """The trainer, and all that three steps produce."""
    mn.seed(0)
    trainer = mn.Trainer(build(), loss, mn.AdamW(0.01), **arguments)
    losses = [float(trainer.step(*batch)) for _ in range(3)]
    return trainer, [losses, *trainer.outputs.values(), *trainer.model.state_dict().values()]


def within(share, *given, **arguments):
    """Trains freely, and again with that share of the arenas."""
    free, expected = train(*given, **arguments)
    limit = free.report.peak_bytes - int((1 - share) * sum(sum(plan.chunks) for plan in schedule_of(free).plans))
    limited, results = train(*given, memory_limit=limit, **arguments)
    assert limited.report.peak_bytes <= limit < free.report.peak_bytes
    assert_same_bits(results, expected)
    check_schedule(schedule_of(limited))
    return free, limited


def smallest(compile_within):
    with pytest.raises(mn.Error, match="memory_limit is 1 bytes") as error:
        compile_within(1)
    fixed = int(str(error.value).split()[-1].replace(",", ""))
    with pytest.raises(mn.Error, match="smallest plan") as error:
        compile_within(fixed)
    return int(re.search(r"found takes ([\d,]+),", str(error.value))[1].replace(",", ""))


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.slow)])
def test_products_and_dropout_are_computed_again_to_the_same_bits(device):
    free, limited = within(0.75, lambda: Deep(dropout=0.2), BATCH, device=device)
    assert archetypes(limited).count("matmul") > archetypes(free).count("matmul")


def test_without_optimizing():
    within(0.6, lambda: Deep(dropout=0.2), BATCH, device="cpu", optimize=False)


def test_running_statistics_are_updated_once():
    within(0.7, lambda: Deep(norm=True), BATCH, device="cpu")


@pytest.mark.slow
def test_a_transformer_in_half_its_arena():
    ids = np.random.default_rng(0).integers(0, 16, (2, 8, 32))
    within(0.5, lambda: mn.models.GPT(16, 32, 16, 4, 2, dropout=0.1), ids, mn.cross_entropy, device="cpu")


@pytest.mark.parametrize("on_cpu", ["optimizer", pytest.param("ssm_scan", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_with_parts_on_the_cpu(on_cpu):
    if on_cpu == "optimizer":
        _, limited = within(0.8, Deep, BATCH, device=GPU, on_cpu=on_cpu)
    else:
        ids = np.random.default_rng(0).integers(0, 11, (2, 4, 32))
        _, limited = within(
            0.8, lambda: mn.models.MambaLM(11, 8, 4, 3), ids, mn.cross_entropy, device=GPU, on_cpu=on_cpu
        )
    assert set(limited.report.on_cpu) == {on_cpu}


def test_what_is_computed_again_reads_a_buffers_old_value(optimize, rng):
    x, start = rng.normal(size=(512, 8)), rng.normal(size=(8, 8)) / 3

    def run(limit):
        state = nn.Buffer(start)

        def function(x):
            h = x
            for _ in range(10):
                h = mn.tanh(h @ state)
            state.assign(new := state * 0.9 + 0.01)
            return mn.grad((h @ new).sum(), [x])[0]

        program = mn.compile(function, "cpu", optimize, memory_limit=limit)
        results = [program(x), program(x), state.numpy()]
        check_schedule(schedule_of(program))
        return program.report, results

    (free, expected), (limited, results) = run(None), run(limit := smallest(run))
    assert limited.peak_bytes <= limit < free.peak_bytes and limited.launches > free.launches
    assert_same_bits(results, expected)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_the_size_that_the_error_names_can_be_had_by_a_random_graph(seed, optimize):
    function, arrays = random_graph(seed, length=16)
    limit = smallest(lambda limit: mn.compile(function, "cpu", optimize, memory_limit=limit)(*arrays))
    program = mn.compile(function, "cpu", optimize, memory_limit=limit)
    assert_same_bits(program(*arrays), mn.compile(function, "cpu", optimize)(*arrays))
    assert program.report.peak_bytes <= limit
    check_schedule(schedule_of(program))


def test_every_limit_above_the_smallest_can_be_met():
    def function(x):
        return mn.grad(model(x).sum(), model.parameters())

    model = Deep()
    graph = planned(function, BATCH[:1], "cpu").fused
    least = smallest(lambda limit: schedule(graph, [CPU_TARGET], True, limit))
    most = schedule(graph, [CPU_TARGET], True).nbytes
    assert least < most
    for limit in range(least, most, (most - least) // 20):
        assert schedule(graph, [CPU_TARGET], True, limit).nbytes <= limit


def test_a_limit_that_is_met_anyway_changes_nothing():
    free, _ = train(Deep, BATCH, device="cpu")
    limited, _ = train(Deep, BATCH, device="cpu", memory_limit=float(free.report.peak_bytes))
    assert limited.dump(stage="scheduled") == free.dump(stage="scheduled")


def test_an_impossible_limit_says_what_is_needed_and_trains_nothing():
    model = Deep()
    before = model.state_dict()
    with pytest.raises(mn.Error, match=r"memory_limit is 1,000 bytes, but the parameters.* alone take [\d,]+") as error:
        mn.fit(model, tuple(BATCH), loss=mn.mse_loss, device="cpu", memory_limit=1000)
    fixed = int(str(error.value).split()[-1].replace(",", ""))
    with pytest.raises(mn.Error, match=rf"smallest plan found takes [\d,]+, of which {fixed:,} are parameters"):
        mn.fit(model, tuple(BATCH), loss=mn.mse_loss, device="cpu", memory_limit=fixed)
    assert_same_bits(model.state_dict().values(), before.values())


@pytest.mark.parametrize("limit", [0, -1, 0.5, "2GB", float("nan"), float("inf")])
def test_a_limit_must_be_a_number_of_bytes(limit):
    with pytest.raises(mn.Error, match="memory_limit, in bytes"):
        mn.compile(abs, "cpu", memory_limit=limit)


@pytest.mark.slow
def test_a_refusal_names_the_least_limit_though_later_repeats_raise_the_peak():
    tn = torch.nn
    first = tn.Conv2d(3, 16, 3, padding=1), tn.BatchNorm2d(16), tn.ReLU(), tn.MaxPool2d(2), tn.Dropout2d(0.1)
    second = tn.Conv2d(16, 32, 3, padding=1), tn.BatchNorm2d(32), tn.ReLU(), tn.AdaptiveAvgPool2d(2)
    trainer = mn.Trainer(
        tn.Sequential(*first, *second, tn.Flatten(), tn.Linear(128, 3)), mn.cross_entropy, device="cpu"
    )
    graph = trainer._call(False, [np.ones((256, 3, 16, 16)), np.zeros(256, int)], {}).compiled.stages.fused
    least, free = smallest(lambda n: schedule(graph, [CPU_TARGET], True, n)), schedule(graph, [CPU_TARGET], True).nbytes
    assert least < 0.6 * free
    for limit in np.linspace(least, free, 4).astype(int):
        assert schedule(graph, [CPU_TARGET], True, limit).nbytes <= limit
    for share in 0.8, 0.88, 0.96:
        with pytest.raises(mn.Error, match=f"found takes {least:,},"):
            schedule(graph, [CPU_TARGET], True, int(share * least))
