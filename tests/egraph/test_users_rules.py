"""`rules=["mine.egg"]`. Most of these rules are false, so that it shows when they take effect."""

import re

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura.egraph import Effort, engine, read_rules, recognise
from meganeura.egraph.checks import fault_in
from meganeura.egraph.terms import term_of
from meganeura.ir import toposort
from meganeura.passes.lowering import lower
from meganeura.passes.resolve import Resolved
from meganeura.runtime.cpu.backend import CPU_TARGET
from tests.ops.cases import CASES
from tests.support import assert_close

X = np.random.default_rng(0).normal(size=(3, 4))
ABS = '(rewrite (Unary "sin" x) (Unary "abs" x))'


@pytest.fixture
def saved(tmp_path):
    def save(text, name="mine.egg"):
        (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


def run(rules, function=mn.sin, device="cpu"):
    program = mn.compile(function, device, rules=rules)
    return program(X), program.report


def fired(report):
    return {name for name in report.rules_fired if ".egg" in name or name.startswith("mine")}


def sine_becomes(term):
    return f'(rule ((= e (Unary "sin" x)) (= s (shape x))) ((union e {term}) (subsume (Unary "sin" x))))'


def test_a_rule_changes_the_program_and_the_dump_names_it(saved, device):
    program = mn.compile(mn.sin, device, rules=[saved(ABS)])
    assert_close(program(X), abs(X))
    assert fired(program.report) == {"mine.egg:1"} and set(program.report.stopped.values()) == {"saturated"}
    assert "mine.egg:1" in program.dump("json")


def test_a_trainer_and_fit_take_rules(saved):
    def loss(prediction, target):
        return mn.sin(prediction - target).mean()

    def losses(train, loss, **arguments):
        mn.seed(0)
        return train(nn.Linear(4, 4), loss=loss, device="cpu", **arguments)

    def by_steps(*given, **arguments):
        trainer = mn.Trainer(*given, **arguments)
        return [float(trainer.step(X, X)) for _ in range(2)]

    def by_fit(model, **arguments):
        history = mn.fit(model, (X, X), batch_size=3, epochs=2, validation=(X, X), **arguments)
        return [*history.loss, history.validation[-1]["loss"]]

    for train in (by_steps, by_fit):
        assert_close(losses(train, loss, rules=[saved(ABS)]), losses(train, lambda a, b: abs(a - b).mean()))


@pytest.mark.parametrize(
    ("ruleset", "gradient"), [("", np.sign), (":ruleset recognise", np.sign), (":ruleset simplify", np.cos)]
)
def test_a_ruleset_picks_the_stage(ruleset, gradient, saved):
    (y, dx), _ = run([saved(f"{ABS[:-1]} {ruleset})")], lambda x: (y := mn.sin(x), mn.grad(y.sum(), [x])[0]))
    assert_close(y, abs(X))
    assert_close(dx, gradient(X))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (f'\ufeff; größe ✓ ( "\r\n\r\n{ABS}\r\n', {"mine.egg:3"}),
        (f"; an old Mac\r{ABS} ; no line end", {"mine.egg:2"}),
        (f'{ABS[:-1]} :name "mine ; (\\"é\\"")', {'mine ; ("é"'}),
        (f'{ABS[:-1]} :name "mine")' * 2, {"mine", "mine'"}),
        (ABS * 2, {"mine.egg:1", "mine.egg:1'"}),
        (ABS.replace("rewrite", "birewrite"), {"mine.egg:1", "mine.egg:1-reversed"}),
        (f"(ruleset own)\n{ABS[:-1]} :ruleset own)", {"mine.egg:2"}),
        (f"{ABS[:-1]} :when ((= (rank (shape x)) 2)) :subsume)", {"mine.egg:1"}),
        (sine_becomes('(Unary "abs" x)'), {"mine.egg:1"}),
        (
            '(relation same (String String)) (let $op "abs") (same "sin" $op)\n'
            "(rewrite (Unary a x) (Unary b x) :when ((same a b)))",
            {"mine.egg:2"},
        ),
    ],
)
def test_ways_to_write_a_rule(text, names, saved):
    result, report = run([saved(text)])
    assert_close(result, abs(X))
    assert fired(report) == names


@pytest.mark.linux  # other systems allow no such names
@pytest.mark.parametrize("name", ['my "rules": (1) ✓.egg', "caf\udce9\n.egg"], ids=["signs", "no text"])
def test_odd_file_names(name, saved):
    result, report = run(saved(ABS, name))
    assert_close(result, abs(X))
    assert len(fired(report)) == 1 and str(report).encode()
    with pytest.raises(mn.Error, match=re.escape(f"{name}:2: ")):
        run(saved("\n(rewrite (Nothing x) x)", name))


def test_several_files_work_together(saved):
    first = saved('(relation cheap (Tensor)) (rule ((Unary "sin" x)) ((cheap x)))', "first.egg")
    second = saved(f"{ABS[:-1]} :when ((cheap x)))", "second.egg")
    assert_close(run([first, saved("; nothing yet", "empty.egg"), str(first), second])[0], abs(X))
    with pytest.raises(mn.Error, match=r"second\.egg:1: .*cheap"):
        run([second])


def test_a_rule_may_bring_in_a_composite(saved):
    path = saved('(rewrite (Unary "sin" x) (Along "softmax" x -1) :subsume :ruleset simplify)')
    assert_close(run([path])[0], np.exp(X) / np.exp(X).sum(-1, keepdims=True))


def test_files_that_cannot_be_read(saved, tmp_path):
    for rules, message in [
        ([tmp_path / "missing.egg"], "cannot read the rules .*missing.egg"),
        ([tmp_path], "cannot read the rules"),
        ([saved(ABS.encode("utf-16"))], "must be UTF-8"),
        ([saved(" " * 2**20, "long.egg")], "long.egg has more than"),
        ([3], "paths of egglog files"),
    ]:
        with pytest.raises(mn.Error, match=message):
            mn.compile(mn.sin, "cpu", rules=rules)


NOT_ALLOWED = ["(run 9)", "(push)", "(pop)", '(include "mine.egg")', '(input times "rows")', "(check (= 1 1))"]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (ABS[:-1] + "\n\n", 1, "never closed"),
        (ABS + ")", 1, "unexpected"),
        ('(rewrite (Unary "sin x) x)', 1, "no closing quote"),
        ("(rewrite (Unary “sin” x) x)", 1, "plain quotes"),
        ("hello", 1, "expected command"),
        ("(" * 5000, 1, "brackets"),
        ('(rewrite (Unary "sin" x)\n\n  (Unry "abs" x))', 3, "Unry"),
        ('(rewrite (Unary "sin" x)\n  (Unary 3 x))', 2, "String"),
        ('(rewrite (Unary "sin" x) y)', 1, "Unbound symbol y"),
        ("(sort Tensor)", 1, "already"),
        (f"{ABS[:-1]} :ruleset simplfy)", 1, "no ruleset simplfy"),
        ("(rule ((Node t)) ((delete (Node t))))", 1, "nothing may be deleted"),
        ('(rule ((Unary "sin" x)) ((panic "not a sine")))', 1, "not a sine"),
        ('(rule ((Unary "sin" x))\n  ((Iota (/ 1 0))))', 2, "failed"),
        *((command, 1, "only rules, declarations and facts") for command in NOT_ALLOWED),
        (sine_becomes('(Reduce "sum" x -1)'), 1, "different shapes"),
        (sine_becomes('(Binary "lt" x x)'), 1, r"equates float32\[3,4\] with bool\[3,4\]"),
        (sine_becomes("(Matmul x x 7 0)"), 1, "flips"),
        (sine_becomes("(Matmul (Iota 3) x 1 0)"), 1, "vector"),
        *(
            (sine_becomes(term), 1, "no valid op")
            for term in [
                '(Unary "sine" x)',
                '(Unary "not" x)',
                '(Binary "add" x (Iota 3))',
                "(Matmul x x 0 0)",
                "(Slice (Concat x x -1) -1 6 4)",
                '(Along "softmax" x 5)',
                "(Reshape (Iota 5) s)",
                '(Unary "to_float32" (Const 2147483648.0 s "int32"))',
                '(Const 1e300 s "float32")',
                "(Attend x x x x x 1.0 0 0 s)",
            ]
        ),
    ],
)
def test_a_broken_file_gets_its_line(text, line, cause, saved):
    path = saved(f'; größe ✓✓✓✓✓✓✓✓ (push)\r\n(rewrite (Unary "cos" x) x)\r\n{text}\r\n')
    with pytest.raises(mn.Error, match=f"^{re.escape(str(path))}:{2 + line}: .*{cause}"):
        run([path])


def test_the_checks_accept_every_op():
    for case in CASES.values():
        traced = mn.trace(case.results, *case.arrays(), training=True)._computation()
        computation = Resolved(traced, training=True, optimize=True).computation
        roots = [] if any(x.op == "grad" for x in toposort(computation.roots)) else lower(computation, CPU_TARGET).roots
        for node in toposort([*computation.roots, *roots]):
            if term := term_of(node):
                assert fault_in(term, node.inputs, None) is None, case.name


@pytest.mark.slow
def test_a_rule_that_never_fires_changes_nothing(saved):
    def plan(**arguments):
        trainer = mn.Trainer(mn.models.GPT(8, 4, 8, 1, 2, dropout=0.1), mn.cross_entropy, device="cpu", **arguments)
        trainer.step(*np.ones((2, 2, 4), int))
        return trainer.dump(stage="scheduled")

    assert plan(rules=[saved(ABS)]) == plan()


COUNTING = "(relation n (i64)) (n 1) "
RUNAWAYS = {
    "linear": ('(rewrite (Unary "cos" x) (Unary "cos" (Unary "abs" (Unary "tanh" x))))', "round limit"),
    "in place": ("(function c () i64 :merge new) (set (c) 0) (rule ((= a (c))) ((set (c) (+ a 1))))", "round limit"),
    "doubling": (COUNTING + "(rule ((n a)) ((n (* a 2)) (n (+ 1 (* a 2)))))", "node limit"),
    "doubling tensors": ('(rule ((shape x)) ((Unary "tanh" x) (Unary "erf" x)))', "node limit"),
    "squaring": ('(rule ((shape x) (shape y)) ((Binary "max" x y)))', "node limit"),
    "sixth power": (
        "(rule ((shape a) (shape b) (shape c) (shape d) (shape e) (shape f)) ((Where a b (Where c d (Where e f f)))))",
        "node limit",
    ),
    "text": ('(relation w (String)) (w "ab") (rule ((w a)) ((w (+ a (+ a (+ a a))))))', "node limit"),
}


@pytest.mark.parametrize("kind", RUNAWAYS)
def test_a_runaway_stops_and_the_report_says_why(kind, saved, monkeypatch):
    monkeypatch.setattr(engine, "_SPARE_ROWS", 3000)
    monkeypatch.setattr(engine, "_MOST_SECONDS", 300)
    monkeypatch.setattr(engine, "_SPARE_BYTES", 2**28)
    text, reason = RUNAWAYS[kind]
    result, report = run([saved(f"{ABS}\n{text}")], lambda x: mn.sin(x) + mn.cos(x * 0))
    assert_close(result, abs(X) + 1)
    assert report.stopped["recognise"] == reason and reason in str(report)


def test_a_single_round_that_would_never_end_meets_the_time_limit(saved, monkeypatch):
    monkeypatch.setattr(engine, "_MOST_SECONDS", 0.5)
    facts = "".join(f"(n {i})" for i in range(100))
    body = "(n a) (n b) (n c) (n d) (n e) (n f) (n g) (< (+ a (+ b (+ c (+ d (+ e (+ f g)))))) 0)"
    whole, effort = mn.trace(mn.sin, X)._computation(), Effort()
    rules = read_rules(saved(f"(relation n (i64)) {facts} (rule ({body}) ((n -1)))"))
    assert [root.op for root in recognise(whole, whole.roots, CPU_TARGET, rules, effort).roots] == ["sin"]
    assert effort.stopped == {"recognise": "time limit"}
    monkeypatch.undo()
    assert_close(run([saved(ABS)])[0], abs(X))
