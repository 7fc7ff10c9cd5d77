"""Small kernels that do not depend on each other share a dispatch."""

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura.ir import Variable
from meganeura.runtime.wgpu.backend import DEFAULT_LIMITS, Gpu
from tests.egraph.random_graphs import random_graph
from tests.schedule.invariants import check_schedule, planned, written
from tests.support import against_reference, assert_close, plan_of, schedule_of


def train(device, layers, rows=4):
    mn.seed(0)
    model = nn.Sequential(*(x for _ in range(layers) for x in (nn.Linear(8, 8), nn.LayerNorm(8))))
    trainer = mn.Trainer(model, mn.mse_loss, mn.AdamW(0.01), device, clip_norm=1)
    batch = np.random.default_rng(0).normal(size=(2, rows, 8))
    return trainer, [float(trainer.step(*batch)) for _ in range(4)]


def test_independent_kernels_are_one_dispatch(device, rng):
    def function(a, b, c):
        return mn.tanh(a), b * 2, mn.exp(c), mn.tanh(c[:2])

    program = against_reference(function, [rng.normal(size=n) for n in (3, 700, 5)], device)
    assert program.report.dispatches == 1 < program.report.launches


def test_every_archetype_beside_the_others(device, rng):
    def function(x, w, at):
        heads = x.reshape(1, 2, 6, 8)
        return x @ w, mn.softmax(x), x.max(0), mn.put(w, at, x[:3], 0), mn.attention(heads, heads, heads), x.T + 1

    program = against_reference(function, [rng.normal(size=(12, 8)), rng.normal(size=(8, 8)), [5, 0, 2]], device)
    check_schedule(schedule_of(program))
    assert program.report.dispatches < program.report.launches


def test_nothing_is_packed_without_optimizing():
    program = against_reference(lambda a, b: (a + 1, b + 1), [np.ones(3), np.ones(4)], "cpu", optimize=False)
    assert program.report.dispatches == program.report.launches > 1


@pytest.mark.slow_cases("gpu")
def test_the_updates_of_a_deep_model_take_a_few_dispatches(device):
    trainer, losses = train(device, layers=4)
    check_schedule(schedule_of(trainer))
    assert_close(losses, train("reference", layers=4)[1])
    weights, plan = {x._variable for x in trainer.model.parameters()}, plan_of(trainer)
    updates = [pack for pack in plan.packs if any(weights.intersection(written(plan.launches[i])) for i in pack)]
    dispatches = trainer._last.executable.launchers[0].timer(updates)()
    assert len(weights) == 16 and len(dispatches) <= 3


@pytest.mark.parametrize("binding", [2**27, 4096])
def test_within_the_default_limits_and_in_many_chunks(binding):
    trainer, losses = train(Gpu(DEFAULT_LIMITS | {"max-storage-buffer-binding-size": binding}), layers=2, rows=128)
    check_schedule(schedule_of(trainer))
    assert_close(losses, train("reference", layers=2, rows=128)[1])
    assert trainer.report.dispatches < trainer.report.launches
    assert len(plan_of(trainer).chunks) > 4 or binding > 4096


def test_buffers_that_read_each_other_see_the_old_values(device):
    a, b, c = (nn.Buffer(np.full(4, value)) for value in (1.0, 2.0, 3.0))

    def rotate():
        new = b + 10, c * 2, a - 5
        for buffer, value in zip((a, b, c), new):
            buffer.assign(value)

    program = mn.compile(rotate, device)
    program()
    check_schedule(schedule_of(program))
    assert [x.numpy().tolist() for x in (a, b, c)] == [[12] * 4, [6] * 4, [-4] * 4]


@pytest.mark.parametrize(("m", "n", "k"), [(5, 7, 3), (70, 36, 130)])
def test_a_product_is_added_to_a_buffer_in_place(m, n, k, device, rng):
    start, a, b = rng.normal(size=(m, n)), rng.normal(size=(m, k)), rng.normal(size=(k, n))
    total = nn.Buffer(start)
    program = mn.compile(lambda a, b: total.assign(total + a @ b), device)
    for _ in range(3):
        program(a, b)
    assert_close(total.numpy(), start + 3 * a @ b)
    last = plan_of(program).launches[-1]
    assert written(last) == [total._variable] and len(last.slots) == len(last.fused.reads)
    assert last.kernel.archetype == "matmul"


@pytest.mark.parametrize(
    "change",
    [lambda x, a: x + x @ a, lambda x, a: x + a @ x, lambda x, a: x.T + a @ a, lambda x, a: x + mn.tanh(x) @ a],
)
def test_a_product_does_not_overwrite_what_it_still_reads(change, device, rng):
    start, a = rng.normal(size=(2, 72, 72))
    state = nn.Buffer(start)
    program = mn.compile(lambda a: state.assign(change(state, a)), device)
    program(a)
    assert_close(state.numpy(), mn.compile(change, "reference")(start, a))
    products = [x for x in plan_of(program).launches if x.kernel.archetype == "matmul"]
    for launch in products:
        operands = [launch.kernel.values[i] for i in launch.kernel.values[launch.kernel.anchors[0]].args]
        assert not {launch.slots[x.attrs[0]] for x in operands if x.op == "load"} & {*written(launch)}
    assert products and isinstance(written(plan_of(program).launches[-1])[0], Variable)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 80))])
def test_no_members_of_a_pack_collide_in_a_random_graph(seed, device):
    check_schedule(planned(*random_graph(seed, length=16), device).scheduled)
