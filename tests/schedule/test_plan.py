import gc
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura.ir import Variable
from meganeura.runtime.cpu.backend import CPU_TARGET
from meganeura.schedule.memory import Block, lay_out
from tests.schedule.invariants import check_schedule, overlap
from tests.support import against_reference, plan_of, schedule_of


@pytest.fixture(scope="module")
def trainer():
    trainer = mn.Trainer(mn.models.GPT(16, 8, 16, 2, 2), mn.cross_entropy, device="cpu")
    trainer.step(*np.ones((2, 4, 8), int))
    return trainer


def test_no_tensor_is_overwritten_before_its_last_read(trainer):
    check_schedule(schedule_of(trainer))


def test_weights_and_moments_are_updated_in_place_by_one_kernel(trainer):
    for parameter in trainer.model.parameters():
        [launch] = [
            x for x in plan_of(trainer).launches if parameter._variable in [x.slots[s] for _, s in x.kernel.stores]
        ]
        assert len(launch.kernel.stores) == 3
        assert all(
            slot < len(launch.fused.reads) and isinstance(launch.slots[slot], Variable)
            for _, slot in launch.kernel.stores
        )


def test_a_step_allocates_nothing(trainer):
    trainer.step(*(batch := np.ones((2, 4, 8), np.int32)))
    tracemalloc.start()
    for _ in range(2000):
        float(trainer.step(*batch))
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 20_000 and peak < 50_000 < trainer.report.peak_bytes


def test_memory_is_reused(rng):
    def function(x, w):
        for _ in range(20):
            x = mn.tanh(x @ w)
        return x

    program = against_reference(function, [rng.normal(size=(64, 64)), np.eye(64)], "cpu")
    assert sum(plan_of(program).chunks) == 4 * 64 * 64 * 4


def test_a_dropped_program_frees_its_memory(device):
    layer = nn.Linear(4, 4)
    program = mn.compile(layer, device)
    program(np.ones((4, 4)))
    executable = program._last.executable.launchers[0]
    memories = [weakref.ref(x) for x in (executable.chunks[0], executable.locate(layer.weight._variable)[0])]
    del program, executable, layer
    gc.collect()
    assert [memory() for memory in memories] == [None, None]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.T,
        lambda x: x[::-1] + x,
        lambda x: x @ x,
        lambda x: x - x.sum(0),
        lambda x: mn.put(x, [0, 1], x[1::-1], 0),
    ],
)
def test_a_buffer_that_is_read_out_of_order_is_not_updated_in_place(change, device, rng):
    start = rng.normal(size=(40, 40))
    state = nn.Buffer(start)
    mn.compile(lambda: state.assign(change(state)), device)()
    np.testing.assert_allclose(state.numpy(), mn.compile(change, "reference")(start), atol=1e-4)


def test_put_changes_a_cache_in_place(device):
    cache = nn.Buffer(np.zeros((64, 8)))

    def append(at, row):
        cache.assign(new := mn.put(cache, at, row, 0))
        return new.sum()

    program = mn.compile(append, device)
    assert [program(i, np.full(8, i)) for i in (1, 2, -1)] == [8, 24, 16]
    assert sum(plan_of(program).chunks) < cache.size * 4


@pytest.mark.parametrize("most", [4096, 4100, 2**30])
def test_blocks_in_use_together_lie_apart_within_the_limit(most, rng):
    blocks = [Block(int(rng.integers(1, 4097)), *sorted(rng.integers(0, 200, 2))) for _ in range(200)]
    blocks += [Block(100), Block(1000), Block(10)]
    regions, chunks = lay_out(blocks, replace(CPU_TARGET, max_bytes=most))
    for i, (block, region) in enumerate(zip(blocks, regions, strict=True)):
        together = (
            x for x, other in zip(regions[:i], blocks) if other.first <= block.last and block.first <= other.last
        )
        assert region.offset % 64 == 0 and not any(overlap(region, other) for other in together)
        assert region.offset + block.nbytes <= chunks[region.chunk] <= most
    assert regions[-3:] == [(0, 0, 100), (0, 128, 1000), (0, 1152, 10)]


def test_a_small_block_does_not_spoil_a_large_gap():
    blocks = [Block(4096, 0, 0), Block(64, 1, 3), Block(4096, 1, 1), Block(8192, 2, 3), Block(4096, 0, 1)]
    assert lay_out(blocks, CPU_TARGET).chunks == [8192 + 64]


def test_rows_are_overwritten_after_their_reductions(device, rng):
    shape = 131, 260
    program = against_reference(
        lambda x, w: mn.softmax(x @ w) ** 2 @ w.T,
        [rng.normal(size=(shape[0], 3)), rng.normal(size=(3, shape[1]))],
        device,
    )
    rows = [x for x in plan_of(program).launches if x.kernel.archetype == "rows" and len(x.kernel.anchors) == 2]
    assert [(x.fused.reads[0].shape, x.kernel.stores[-1][1]) for x in rows] == [(shape, 0)]
