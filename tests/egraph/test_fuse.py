"""What fusion makes of typical graphs. Every program here is also checked against the reference."""

import numpy as np
import pytest

import meganeura as mn
from meganeura.egraph import rewrite
from meganeura.ops import attention, conv_ops
from tests.egraph.rewriting import nodes_of
from tests.support import against_reference, archetypes, assert_close, plan_of, schedule_of

CASES = {
    "chain": (lambda x, w: mn.tanh(x * 2 + 1) * x, ["map"]),
    "views": (lambda x, w: mn.pad(x.T[::2], 1) + 1, ["map"]),
    "prologue and epilogue": (lambda x, w: mn.sqrt((x * x).sum(1) + 1), ["rows"]),
    "columns": (lambda x, w: mn.sqrt((x * x).sum(0) + 1), ["columns"]),
    "softmax": (lambda x, w: mn.softmax(x + 1), ["rows"]),
    "layer norm": (lambda x, w: mn.layer_norm(x, w[0], w[1]), ["rows"]),
    "matmul epilogue": (lambda x, w: mn.relu(x @ w.T + w[0]) + x, ["matmul"]),
    "no arithmetic in an operand": (lambda x, w: mn.exp(x) @ w, ["map", "matmul"]),
    "one matmul a kernel": (lambda x, w: (x @ w) * (w @ x), ["matmul", "matmul"]),
    "a transposed result is no epilogue": (lambda x, w: (m := x @ w) + m.T, ["matmul", "map"]),
    "a statistic spread the other way": (lambda x, w: x - x.sum(1), ["rows", "map"]),
    "rows of two lengths": (lambda x, w: x.sum(1) + w[:, :4].sum(1), ["rows", "rows"]),
    "a cheap shared value is recomputed": (lambda x, w: [(y := x + 1).sum(1), y.sum(0)], ["rows", "columns"]),
    "several results": (lambda x, w: [m := x @ w, mn.silu(m) + x, m > 0], ["matmul"]),
    "no result that needs a later kernel": (lambda x, w: [m := x @ w, m + m @ w], ["matmul", "matmul"]),
    "gather": (lambda x, w: w[(x[0] > 0).astype("int32")] * 2 + x, None),
}


@pytest.mark.slow_cases("gpu")
@pytest.mark.parametrize("name", CASES)
def test_kernels(name, device, rng):
    function, expected = CASES[name]
    program = against_reference(function, rng.normal(size=(2, 12, 12)), device)
    if expected:
        assert archetypes(program) == expected
    else:
        assert [launch.fused.writes[0].size for launch in plan_of(program).launches].count(144) == 1


def test_a_costly_shared_value_is_stored(rng):
    def function(x):
        y = mn.erf(mn.sin(x))
        return y.sum(1), y.sum(0)

    program = against_reference(function, [rng.normal(size=(256, 256))], "cpu")
    assert sum(value.op == "sin" for launch in plan_of(program).launches for value in launch.kernel.values) == 1


def test_a_maximum_is_found_again_in_recomputed_values(device, rng):
    """Kernels may round a · b + c differently, so the maximum and the test for it must read the same stored bits."""

    def function(a, b):
        product = a * b
        return mn.grad((product + 0.1).max(0).sum() + product.sum() * 1e-3, [a])

    program = against_reference(function, rng.normal(size=(2, 9, 40)), device)
    assert (
        sum(value.attrs == ("0.10000000149011612",) for x in plan_of(program).launches for value in x.kernel.values)
        == 1
    )


@pytest.mark.slow_cases("gpu")
def test_attention_stores_no_scores(device, rng):
    def function(q, mask):
        return mn.grad(mn.attention(q, q[:, :1], q[:, 1:], causal=True, mask=mask, dropout=0.1).sum(), [q])

    program = mn.compile(function, device, training=True)
    program(rng.normal(size=(1, 2, 256, 4)), np.arange(256) < 200)
    assert (
        max(node.size for launch in plan_of(program).launches for node in launch.fused.writes) <= 256 * 16
    )  # dq, dk and dv


def test_a_long_chain_is_fused_like_a_short_one():
    def function(x):
        for _ in range(1500):
            x = x * 0.999 + 0.001
        return x

    program = against_reference(function, [np.linspace(0, 2, 8)], "cpu", tolerance=1e-4)
    assert program.report.ops == 3000 and program.report.dispatches < 60


def test_a_transformer_step_is_optimized_whole_and_always_alike():
    ids = np.arange(32).reshape(2, 16)
    trainers = [
        mn.Trainer(mn.models.GPT(32, 16, 16, 3, 2), mn.cross_entropy, device="cpu", optimize=on)
        for on in (True, True, False)
    ]
    for trainer in trainers:
        trainer.step(ids, ids)
    first, second, plain = trainers
    assert first.dump(stage="scheduled") == second.dump(stage="scheduled")
    assert plain.report.dispatches > 4 * first.report.dispatches
    assert first.report.rules_fired["fuse-matmul"] and not plain.report.rules_fired


def test_an_update_of_several_values_takes_in_no_matmul(device):
    """A 1 × 1 weight's gradient is so cheap that recomputing it in the update would otherwise pay."""
    trainer = mn.Trainer(mn.nn.Linear(1, 1), mn.mse_loss, mn.Adam(0.1), device=device)
    weights = [parameter._variable for parameter in trainer.model.parameters()]
    losses = [float(trainer.step([[1.0], [2.0]], [[3.0], [5.0]])) for _ in range(300)]
    assert {
        x.kernel.archetype
        for x in plan_of(trainer).launches
        if len(x.kernel.stores) == 3 and x.slots[x.kernel.stores[0][1]] in weights
    } == {"map"}
    assert losses[-1] < 1e-3


MEETING_THE_MAXIMUM = {
    "compared": lambda x, y: ((h := (p := x * y) + y) == h.max(-1, keepdims=True)).sum(-1) + 0 * p[:, 0],
    "selected": lambda x, y: (mn.where((h := (p := x * y) + y) == h.max(-1, keepdims=True), p, 0.0) != 0).sum(-1),
    "softmax": lambda x, y: mn.softmax(x * 1e9).sum(-1),
    "negated": lambda x, y: mn.softmax(-(x * 1e9)).sum(-1),
    "shared product": lambda x, y: (mn.softmax((p := x * 1e9) + y) * (p * 0 + 1)).sum(-1),
    "taken from it": lambda x, y: 1 + mn.sqrt((h := x * y).max(-1, keepdims=True) - h).min(-1),
}


@pytest.mark.slow_cases("gpu")
@pytest.mark.parametrize("name", MEETING_THE_MAXIMUM)
def test_a_value_equals_its_own_maximum_exactly(name, device, rng):
    assert (mn.compile(MEETING_THE_MAXIMUM[name], device)(*rng.normal(size=(2, 64, 33))) == 1).all()


def test_a_kernel_never_gathers_from_its_own_result_or_a_later_one(device, rng):
    def function(x, w, order):
        h = x @ w
        return h, h + h[order], h + (x @ w.T)[order]

    against_reference(function, [*rng.normal(size=(2, 12, 12)), rng.permutation(12)], device)


def test_the_gradient_of_a_loop_over_slices_is_not_quadratic(rng):
    def function(x):
        steps = [x[:, t] * (t + 1) for t in range(1, 60)] + [x[:, 3], x[:, 2:9].sum(1)]
        return mn.grad(sum((step * step).sum() for step in steps), [x])

    program = against_reference(function, [rng.normal(size=(2, 64, 8))], "cpu")
    assert program.dump(stage="simplified").count("= pad(") <= 3


def test_views_too_large_to_number_go_in_halves(monkeypatch, rng):
    def function(x, w, q, mask):
        y, z = mn.conv2d(x, w, padding=1), mn.attention(q, q, q, causal=True, mask=mask)
        return y, z, *mn.grad((y * y).sum() + (z * z).sum(), [x, w, q])

    arrays = *(rng.normal(size=s) for s in [(3, 2, 5, 5), (4, 2, 3, 3), (3, 2, 20, 4)]), rng.random((3, 1, 1, 20)) < 0.8
    expected = mn.compile(function, "reference")(*arrays)
    for module in (conv_ops, attention, rewrite):
        monkeypatch.setattr(module, "INT_MAX", 1000)
    program = mn.compile(function, "cpu")
    for result, value in zip(program(*arrays), expected):
        assert_close(result, value)
    assert archetypes(program).count("attention") == 9
    assert max(node.size for node in nodes_of(schedule_of(program).computation, "windows", "concat")) <= 1000
