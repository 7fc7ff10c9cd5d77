"""Equal bits: neither threads, nor a limit on memory, nor the clock changes a result."""

import itertools
import time

import numpy as np
import pytest

import meganeura as mn
from meganeura import disk
from meganeura.egraph import engine
from tests.egraph.random_graphs import random_graph
from tests.schedule.test_memory_limit import smallest
from tests.support import assert_close, assert_same_bits

IDS = np.random.default_rng(0).integers(0, 65, (2, 8, 64))
LOGITS = np.random.default_rng(0).normal(size=(8, 10)) * 200


def trained(threads):
    mn.seed(0)
    trainer = mn.Trainer(mn.models.GPT(65, 64, 64, 1, 4), mn.cross_entropy, device="cpu", threads=threads)
    losses = [float(trainer.step(*IDS)) for _ in range(3)]
    return [losses, *trainer.model.state_dict().values()]


def test_the_number_of_threads_changes_no_bit():
    assert_same_bits(trained(8), trained(2))


@pytest.mark.slow_cases("gpu")
def test_a_memory_limit_changes_no_bit(device):
    function, arrays = random_graph(6, length=16)  # left to itself, GCC fuses another product of it under the limit

    def run(limit):
        return mn.compile(function, device, memory_limit=limit)(*arrays)

    assert_same_bits(run(smallest(run)), run(None))


@pytest.fixture
def uncached(monkeypatch):
    monkeypatch.setattr(disk.Record, "read", lambda _: None)


def written_out(x):
    """It overflows unless it is recognised, which takes three rounds."""
    return -mn.log(mn.exp(x) / mn.exp(x).sum(-1, keepdims=True))


def compiled(device="cpu", **arguments):
    program = mn.compile(written_out, device, **arguments)
    assert_close(program(LOGITS), mn.compile(lambda x: -mn.log_softmax(x), "reference")(LOGITS))
    return program.report.stopped, program.report.rules_fired, program.dump(stage="scheduled")


def test_a_pause_changes_no_plan(device, uncached, monkeypatch):
    expected, pauses = compiled(device), itertools.count(0, 21)
    for name in ("perf_counter", "monotonic"):
        monkeypatch.setattr(time, name, lambda clock=getattr(time, name): clock() + next(pauses))  # noqa: B008
    assert compiled(device) == expected


def test_a_pause_changes_no_plan_with_a_users_rules(uncached, monkeypatch, tmp_path):
    (path := tmp_path / "mine.egg").write_text('(rewrite (Unary "exp" (Unary "log" x)) x)')
    expected, pauses = compiled(rules=[path]), itertools.count(0, 21)
    monkeypatch.setattr(time, "perf_counter", lambda: next(pauses))
    assert compiled(rules=[path]) == expected


def test_formulas_are_recognised_although_a_users_rule_runs_away(monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "_SPARE_ROWS", 100)
    facts, path = "".join(f"(n {i})" for i in range(100)), tmp_path / "mine.egg"
    path.write_text(f"(relation n (i64)) (relation both (i64 i64)) {facts} (rule ((n a) (n b)) ((both a b)))")
    assert compiled(rules=[path])[0]["recognise"] == "node limit"
