import json
from itertools import pairwise

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura.runtime.wgpu.backend import DEFAULT_LIMITS, Gpu
from tests.support import GPU, assert_same_bits

X = np.random.default_rng(0).normal(size=(6, 4))


def profile_of(function, *shapes, device="cpu"):
    program = mn.compile(function, device)
    program(*map(np.ones, shapes))
    return program.profile(runs=1)


def new_trainer(**arguments):
    mn.seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.25), nn.Linear(4, 4))
    return mn.Trainer(model, mn.mse_loss, mn.AdamW(0.1), **arguments)


@pytest.mark.parametrize(
    ("function", "shapes", "what", "words", "flops"),
    [
        (lambda a, b: a + b, [(10, 30)] * 2, "map 300", 900, 300),
        (lambda a, b: a * b, [(10, 30), (30,)], "map 300", 630, 300),
        (lambda a: a[:2] + 1, [(10, 30)], "map 60", 120, 60),
        (lambda a: a.sum(1), [(10, 30)], "rows 10×30", 310, 300),
        (lambda a, b: a @ b, [(5, 7), (7, 3)], "matmul 5×3×7", 35 + 21 + 15, 2 * 5 * 7 * 3),
        (lambda a, b, c: a @ b + c, [(2, 5, 7), (2, 7, 3), (3,)], "matmul 2×5×3×7", 70 + 42 + 3 + 30, 420 + 30),
    ],
)
def test_the_work_of_known_kernels(function, shapes, what, words, flops, device):
    [kernel] = profile_of(function, *shapes, device=device).kernels
    assert (kernel.what, kernel.nbytes, kernel.flops) == (what, 4 * words, flops)
    assert "test_profile.py" in kernel.source and kernel.seconds >= 0 < kernel.predicted_seconds


@pytest.mark.parametrize(("causal", "scores"), [(False, 64), (True, 36)])
def test_attention_counts_the_scores_that_it_sees(causal, scores):
    kernels = profile_of(lambda q, k, v: mn.attention(q, k, v, causal=causal), *[(1, 2, 8, 4)] * 3).kernels
    assert [x.flops for x in kernels if x.what == "attention forward"] == [2 * scores * 2 * (4 + 4)]


@pytest.mark.parametrize(
    "arguments", [{"device": "cpu"}, {"device": GPU}, {"device": GPU, "on_cpu": "optimizer"}], ids=str
)
@pytest.mark.slow_cases("gpu")
def test_profiling_changes_no_bit_of_training(arguments):
    def train(profiled):
        trainer, losses, results = new_trainer(**arguments), [], []
        for i in range(4):
            losses.append(trainer.step(X * (np.nan if i == 1 else 1), -X))
            if profiled and i < 3:
                profile = trainer.profile(runs=1)
                assert (len(profile.kernels), len(profile.dispatches)) == (
                    trainer.report.launches,
                    trainer.report.dispatches,
                )
            if i:  # the first loss is still on the device
                results += trainer.outputs.values()
        return [*results, [*map(float, losses)], trainer.skipped, *trainer.model.state_dict().values()]

    assert_same_bits(train(profiled=True), train(profiled=False))


def test_a_programs_buffers_stay(device):
    total = nn.Buffer(np.zeros(4))
    program = mn.compile(lambda x: total.assign(total + x), device)
    program(np.ones(4))
    program.profile()
    assert total.numpy().tolist() == [1] * 4
    program(np.ones(4))
    assert total.numpy().tolist() == [2] * 4


def test_the_table_and_the_trace(device, tmp_path):
    trainer = new_trainer(device=device)
    trainer.step(X, -X)
    profile, report = trainer.profile(runs=2), trainer.report
    summary, _, table = str(profile).split("\n\n")
    header, *rows = table.splitlines()
    assert {"kernel", "GB/s", "GFLOP/s", "line"} <= {*header.split()} and len(rows) == report.kernels
    assert f"{report.launches} kernels" in summary and f"{report.dispatches} dispatches" in summary
    source = trainer.dump(stage="source")
    assert all(row.split()[0] in source for row in rows)
    assert sum(x.nbytes for x in profile.kernels) == sum(x.nbytes for x in profile.dispatches)

    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text(), parse_constant=pytest.fail)["traceEvents"]
    assert events == json.loads(profile.trace())["traceEvents"]
    tracks = {x["args"]["name"]: x["tid"] for x in events if (x["ph"], x["name"]) == ("M", "thread_name")}
    for track, count in [("dispatches", report.dispatches), ("kernels alone", report.launches)]:
        slices = [x for x in events if x["ph"] == "X" and x["tid"] == tracks[track]]
        assert len(slices) == count and all(x["dur"] > 0 and x["name"] and x["pid"] == 1 for x in slices)
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))


def test_a_graph_that_has_not_run_can_be_profiled(device):
    graph = mn.Graph()
    graph.output("y", graph.input("x", (4,)) * 2)
    assert [x.what for x in mn.compile(graph, device).profile(runs=1).kernels] == ["map 4"]


def test_errors(tmp_path):
    with pytest.raises(mn.Error, match="nothing is compiled yet"):
        mn.compile(abs, "cpu").profile()
    with pytest.raises(mn.Error, match="nothing to profile"):
        profile_of(abs, 3, device="reference")
    with pytest.raises(mn.Error, match="no timestamp queries"):
        profile_of(abs, 3, device=Gpu(DEFAULT_LIMITS))
    with pytest.raises(mn.Error, match=r"cannot write the trace .*missing"):
        profile_of(abs, 3).save(tmp_path / "missing" / "trace.json")
    program = mn.compile(abs, "cpu")
    program(1.0)
    with pytest.raises(mn.Error, match="runs"):
        program.profile(runs=0)
