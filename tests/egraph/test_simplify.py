"""Each simplification fires and keeps the value, and what would hide a NaN or lose a result does not."""

import re
import shutil

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura.egraph import engine, simplify
from meganeura.egraph.simplify import FILES
from meganeura.ir import toposort
from meganeura.ops.core import apply, full, tensor
from meganeura.ops.lowering import lower
from meganeura.ops.reference import evaluate
from meganeura.program.marks import Resolved
from meganeura.resources import resource
from tests.support import against_reference, assert_close, plan_of


def const(value, shape=(3, 4)):
    return mn.broadcast_to(value, shape)


def scattered(x):
    return apply("scatter", [full((1, 3, 4), 0), tensor([[2, 0, 2]]), x[None]], "add")


# A rule, a function of two (3, 4) tensors that needs it, and the ops that are left.
CASES = [
    ("const-on-right", lambda x, y: 1 * x, ""),
    ("add-zero", lambda x, y: x + 0, ""),
    ("sub-zero", lambda x, y: x - 0, ""),
    ("mul-one", lambda x, y: x * 1, ""),
    ("div-one", lambda x, y: x / 1, ""),
    ("neg-neg", lambda x, y: -(-x + 0), ""),
    ("add-neg", lambda x, y: x + -y, "sub"),
    ("sub-neg", lambda x, y: x - -y, "add"),
    ("not-not", lambda x, y: ~(x != y), "eq"),
    ("and-true", lambda x, y: (x < y) & True, "lt"),
    ("and-false", lambda x, y: (x < y) & False, ""),
    ("or-false", lambda x, y: (x < y) | False, "lt"),
    ("where-true", lambda x, y: mn.where(True, x, y), ""),
    ("where-false", lambda x, y: mn.where(False, x, y), ""),
    ("where-same", lambda x, y: mn.where(x < y, x, x), ""),
    ("where-not", lambda x, y: mn.where(x != y, x, y), "eq where"),
    ("pow-one", lambda x, y: x**1, ""),
    ("pow-two", lambda x, y: x**2, "mul"),
    ("pow-three", lambda x, y: x**3, "mul mul"),
    ("pow-four", lambda x, y: x**4, "mul mul"),
    ("pow-half", lambda x, y: x**0.5, "sqrt"),
    ("pow-minus-half", lambda x, y: x**-0.5, "rsqrt"),
    ("add-into-scatter", lambda x, y: y[None] + scattered(x), "reshape reshape scatter"),
    ("add-into-scatter-left", lambda x, y: scattered(x) + y[None], "reshape reshape scatter"),
    ("fold-normal", lambda x, y: x * (const(0.25) * 4), ""),
    ("fold-zero", lambda x, y: x + (const(2.0) - 2), ""),
    ("fold-add", lambda x, y: const(2.0) + 3, ""),
    ("fold-sub", lambda x, y: const(2.0) - 3, ""),
    ("fold-mul", lambda x, y: const(2.0) * 3, ""),
    ("fold-div", lambda x, y: const(2.0) / 3, ""),
    ("fold-neg", lambda x, y: -const(2.0), ""),
    ("fold-equal", lambda x, y: const(2.0) == 2, ""),
    ("fold-unequal", lambda x, y: const(2.0) == 0, ""),
    ("fold-not", lambda x, y: ~const(True), ""),
    ("reshape-const", lambda x, y: x * const(1.0, (12,)).reshape(3, 4), ""),
    ("broadcast-const", lambda x, y: const(2.0), ""),
    ("transpose-const", lambda x, y: x * const(1.0, (4, 3)).T, ""),
    ("view-const", lambda x, y: x * const(1.0, (5, 4))[1:4], ""),
    ("reshape-nothing", lambda x, y: x.reshape(12).reshape(3, 4), ""),
    ("reshape-reshape", lambda x, y: x.reshape(12).reshape(2, 6), "reshape"),
    ("broadcast-broadcast", lambda x, y: const(const(x, (2, 3, 4)), (5, 2, 3, 4)), "broadcast"),
    ("transpose-nothing", lambda x, y: x.T.T, ""),
    ("transpose-transpose", lambda x, y: x.reshape(2, 3, 2).transpose(1, 2, 0).transpose(0, 2, 1), "reshape transpose"),
    ("transpose-past-unary", lambda x, y: mn.exp(x.T).T, "exp"),
    ("transpose-past-binary", lambda x, y: (x.T - y.T).T, "sub"),
    ("transpose-past-where", lambda x, y: mn.where(x.T < y.T, x.T, y.T).T, "lt where"),
    ("const-as-transpose", lambda x, y: mn.relu(x.T).T, "max"),
    ("broadcast-past-unary", lambda x, y: mn.exp(const(x, (9, 3, 4))), "exp broadcast"),
    ("broadcast-past-binary", lambda x, y: const(x, (9, 3, 4)) / const(y, (9, 3, 4)), "div broadcast"),
    ("broadcast-past-const", lambda x, y: const(x, (9, 3, 4)) / 3, "div broadcast"),
    ("transpose-into-left", lambda x, y: x.T @ y, "matmul"),
    ("transpose-into-right", lambda x, y: x @ y.T, "matmul"),
    ("transpose-of-matmul", lambda x, y: (x @ y.T).T, "matmul"),
]


def simplified(function, *arrays):
    before = lower(Resolved(mn.trace(function, *arrays)._computation(), training=False).computation)
    after, fired = simplify(before)
    leaf = dict(zip(before.inputs, arrays))

    def values(computation):
        return evaluate(computation.roots, lambda node: leaf[node] if node.op == "input" else node.attrs[0].read())[0]

    assert_close(values(after), values(before), 1e-7)
    return " ".join(node.op for node in toposort(after.roots) if node.inputs), fired


@pytest.mark.parametrize(("rule", "function", "left"), CASES, ids=[case[0] for case in CASES])
def test_rule(rule, function, left, rng):
    x, y = rng.normal(size=(2, 3, 4)).astype(np.float32)
    x[0, :3] = np.nan, np.inf, 0
    ops, fired = simplified(function, x, y)
    assert fired[rule] and ops == left


def test_every_rule_has_a_case():
    text = "".join((resource("rewrites") / name).read_text() for name in FILES)
    names = re.findall(r':name "([^"]+)"', text)
    assert len(names) == text.count("(rule ")
    assert {name for name in names if not name.startswith(("load-", "note-"))} == {case[0] for case in CASES}


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x * 0, "mul"),
        (lambda x: x - x, "sub"),
        (lambda x: x / x, "div"),
        (lambda x: const(1e30) * 1e30, "mul"),
        (lambda x: const(1e-30) * 1e-30, "mul"),
        (lambda x: 1 / (const(0.0) * -1), "mul div"),
        (lambda x: const(1.0) / 0, "div"),
        (lambda x: x[:3, :3] + x[:3, :3].T, "slice transpose add"),
    ],
)
def test_must_not_fire(function, left):
    assert simplified(function, np.full((3, 4), np.inf, np.float32))[0].removesuffix(" broadcast") == left


def test_a_convolutional_network_keeps_its_channels_last(rng):
    blocks = [x for n in (1, 8) for x in (nn.Conv2d(n, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))]
    trainer = mn.Trainer(nn.Sequential(*blocks, nn.Flatten(), nn.Linear(72, 3)), mn.cross_entropy, device="cpu")
    trainer.step(rng.normal(size=(5, 1, 12, 12)), [0, 1, 2, 0, 1])
    shapes = {node.shape for node in toposort(plan_of(trainer).computation.roots)}
    assert (5, 12, 12, 8) in shapes and not shapes & {(5, 8, 12, 12), (5, 8, 6, 6)}


def test_a_failure_in_egglog_is_an_error(tmp_path, monkeypatch):
    shutil.copytree(resource("rewrites"), tmp_path / "rewrites")
    (tmp_path / "rewrites" / "layout.egg").write_text("(rule ((Nonsense x)) ())")
    monkeypatch.setattr(engine, "resource", lambda folder: tmp_path / folder)
    with pytest.raises(mn.Error, match=r"egglog failed in layout\.egg"):
        mn.compile(lambda x: x + 1, "cpu")([1.0])
    against_reference(lambda x: x + 1, [[1.0]], "cpu", optimize=False)
