"""Parts of a GPU program on the CPU."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura import runtime as backends
from meganeura.ops.core import HANDOVER
from meganeura.pipeline import stages
from meganeura.runtime import Interpreter
from meganeura.runtime.wgpu.backend import DEFAULT_LIMITS, Gpu
from tests.ops.test_scan import gated, operands
from tests.schedule.invariants import check_schedule, planned
from tests.support import GPU, assert_close, schedule_of

BATCHES = np.random.default_rng(0).integers(0, 11, (20, 2, 2, 19))
PLACEMENTS = [(), ("ssm_scan",), ("optimizer",), ("ssm_scan", "optimizer")]


def train(device, on_cpu=(), optimize=True):
    mn.seed(0)
    model = mn.models.MambaLM(11, width=8, layers=2, d_state=3)
    trainer = mn.Trainer(model, mn.cross_entropy, mn.AdamW(0.01), device, optimize, on_cpu, clip_norm=1)
    return trainer, [float(loss) for loss in [trainer.step(*batch) for batch in BATCHES]]


@pytest.fixture(scope="module")
def expected():
    return train("reference")


@pytest.fixture(scope="module")
def runs():
    return {on_cpu: train(GPU, on_cpu) for on_cpu in PLACEMENTS}


@pytest.mark.parametrize("on_cpu", PLACEMENTS)
@pytest.mark.slow
def test_every_placement_gives_the_same_curve(on_cpu, runs, expected):
    trainer, losses = runs[on_cpu]
    assert_close(losses, expected[1], 1e-5)
    assert set(trainer.report.on_cpu) == set(on_cpu) and bool(trainer.report.transfers) == bool(on_cpu)
    check_schedule(schedule_of(trainer))
    # Another program, wholly on the GPU, sees the weights wherever they were updated.
    logits, exact = (
        mn.compile(trainer.model, GPU)(BATCHES[0, 0]),
        mn.compile(expected[0].model, "reference")(BATCHES[0, 0]),
    )
    assert_close(logits, exact, 1e-3)


@pytest.mark.slow
def test_the_batch_is_not_copied_to_a_side_that_never_reads_it(runs):
    on_gpu, on_cpu = schedule_of(runs["optimizer",][0]).plans
    assert {0, 1} <= on_gpu.inputs.keys() and not {0, 1} & on_cpu.inputs.keys()


@pytest.mark.slow
def test_without_rewrites(expected):
    assert_close(train(GPU, PLACEMENTS[3], optimize=False)[1], expected[1], 1e-5)


@pytest.mark.slow
def test_only_the_scans_operands_and_results_cross(runs):
    trainer = runs["ssm_scan",][0]
    gpu, cpu = schedule_of(trainer).plans
    assert "scan" not in {x.kernel.archetype for x in gpu.launches} and "matmul" not in {
        x.kernel.archetype for x in cpu.launches
    }
    wide, narrow, a, d = 2 * 19 * 16, 2 * 19 * 3, 16 * 3, 16
    # x, delta and z, b and c, a and d, their gradients, and the result and its gradient. The states stay.
    assert trainer.report.transfer_bytes == 2 * 4 * (2 * (3 * wide + 2 * narrow + a + d) + 2 * wide)
    assert len(schedule_of(trainer).phases) == 9
    for format in ("text", "dot"):
        assert trainer.dump(format, "scheduled").count("transfer %") == trainer.report.transfers
    assert "ssm_scan on the CPU" in str(trainer.report) and "@compute" in trainer.dump(stage="source")


@pytest.mark.slow
def test_moments_take_no_room_on_the_gpu(runs):
    trainer = runs["optimizer",][0]
    moments = [moment for own in trainer._state.moments.values() for moment in own.values()]
    assert moments and all(list(moment.replicas) == [backends.open_device("cpu").space] for moment in moments)
    assert trainer.report.device_bytes < runs[()][0].report.device_bytes


def test_the_guard_and_checkpoints_with_the_optimizer_on_the_cpu(tmp_path):
    layer, x = nn.Linear(3, 3), np.eye(3)
    trainer = mn.Trainer(layer, mn.mse_loss, device=GPU, on_cpu="optimizer")
    before = layer.weight.numpy()
    trainer.step(x * np.nan, x)
    assert trainer.skipped == 1 and (layer.weight.numpy() == before).all()
    trainer.step(x, x)
    trainer.save(tmp_path / "run")
    ahead = [float(trainer.step(x, x)) for _ in range(3)]
    trainer.load(tmp_path / "run")
    assert [float(trainer.step(x, x)) for _ in range(3)] == ahead and ahead[2] < ahead[0]


def test_a_state_that_the_cpu_writes_and_the_gpu_reads(rng):
    state, (x, b) = nn.Buffer(np.zeros((2, 3, 3))), rng.normal(size=(2, 2, 4, 3))

    def function(x):
        y, h = mn.ssm_scan(x, abs(x), -np.ones((3, 3)), b, b, h0=state, return_state=True)
        state.assign(h)
        return y, h, h * 2 + state

    results = []
    for program in (mn.compile(function, GPU, on_cpu=["ssm_scan"]), mn.compile(function, "reference")):
        state._variable.write(np.zeros((2, 3, 3), np.float32))
        results.append(np.concatenate([result.ravel() for _ in range(3) for result in program(x)]))
    assert_close(*results)


@pytest.mark.parametrize(("buffers", "joins"), [(8, 2), (11, 0)])
def test_a_scans_operands_are_joined_only_where_buffers_are_short(buffers, joins, rng):
    device = copy.copy(backends.open_device("gpu"))
    device.target = replace(device.target, max_buffers=buffers)
    stages = planned(gated, [*operands(rng, 2, 19, 5, 3), np.ones((2, 19, 5))], device)
    launches = stages.scheduled.plans[0].launches
    assert not stages.on_cpu and max(len(x.slots) for x in launches) <= buffers
    assert sum(node.op is HANDOVER for x in launches for node in x.fused.writes) == joins


@pytest.mark.slow
def test_a_scan_beyond_the_adapters_limits_falls_back(expected):
    trainer, losses = train(Gpu(DEFAULT_LIMITS | {"max-storage-buffer-binding-size": 8192}))
    assert_close(losses, expected[1], 1e-5)
    assert "the adapter binds 8,192" in trainer.report.on_cpu["ssm_scan"] and "binds 8,192" in str(trainer.report)


def test_other_devices_accept_on_cpu_and_a_wrong_part_is_an_error(monkeypatch):
    trainer = mn.Trainer(nn.Linear(1, 1), mn.mse_loss, device="cpu", on_cpu=["ssm_scan", "optimizer"])
    trainer.step([[1.0]], [[1.0]])
    assert not trainer.report.on_cpu
    with pytest.raises(mn.Error, match="not 'scan'"):
        mn.compile(abs, on_cpu=["scan"])
    trainer = mn.Trainer(nn.Linear(1, 1), mn.mse_loss, device=GPU, on_cpu=["optimizer"])
    monkeypatch.setattr(stages, "open_device", lambda name, threads: Interpreter("cpu (NumPy)", "float32"))
    with pytest.raises(mn.Error, match=r"optimizer .* need a C compiler"):
        trainer.step([[1.0]], [[1.0]])
