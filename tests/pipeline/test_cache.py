"""Plans on disk."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import meganeura as mn
from meganeura import disk, nn
from meganeura.egraph import engine
from meganeura.runtime.cpu import Cpu, find_compiler
from tests.support import assert_close, assert_same_bits, run_python

X = np.random.default_rng(0).normal(size=(4, 4))
TRAIN = """
import json, sys, numpy as np, meganeura as mn
mn.seed(0)
trainer = mn.Trainer(mn.models.GPT(8, 4, 8, 1, 2, dropout=0.1), mn.cross_entropy, device="cpu", clip_norm=1)
losses = [float(trainer.step(*np.arange(16).reshape(2, 2, 4) % 7)) for _ in range(3)]
print(json.dumps([losses, trainer.report.cached, trainer.report.optimize_seconds, "egglog" in sys.modules]))
"""


@pytest.fixture(autouse=True)
def plans(tmp_path, monkeypatch):
    """An empty cache of plans. That of the kernels stays."""
    monkeypatch.setattr(disk, "cache_dir", lambda: tmp_path)
    return tmp_path / "plans"


def run(function, *arrays, device="cpu", **arguments):
    program = mn.compile(function, device, **arguments)
    return program(*arrays or [X]), program.report


def train(model=None, optimizer=None, device="cpu", **arguments):
    mn.seed(0)
    model = model or nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    trainer = mn.Trainer(model, mn.mse_loss, optimizer or mn.AdamW(0.1), device, **arguments)
    losses = [float(trainer.step(X, -X)) for _ in range(3)]
    return trainer, [losses, *model.state_dict().values()]


def entry_of(folder):
    """Without the time that it took."""
    [path] = (folder / "plans").iterdir()
    return path.name, re.sub(r'"optimize_seconds": [^,]+', "", path.read_text().partition("\n")[2])


def test_processes_build_the_same_plan_at_once_and_a_later_one_needs_no_egglog(tmp_path):
    def process(folder, seed):
        return json.loads(run_python("-c", TRAIN, MEGANEURA_CACHE=tmp_path / folder, PYTHONHASHSEED=seed))

    with ThreadPoolExecutor(3) as pool:
        built = list(pool.map(process, ["shared", "shared", "apart"], [1, 2, 3]))
    assert entry_of(tmp_path / "shared") == entry_of(tmp_path / "apart")
    losses, cached, seconds, imported = process("shared", 4)
    assert cached and not imported and all(losses == other[0] for other in built)
    assert 0 < seconds in [other[2] for other in built[:2]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        ("GPT(8, 4, 16, 3, 2, dropout=0.1, bias=True)", 'device="gpu"'),
        ("GPT(8, 4, 8, 3, 2)", 'device="cpu", optimize=False'),
        ("MambaLM(8, 8, 2, 3)", 'device="gpu", on_cpu=["ssm_scan", "optimizer"]'),
    ],
)
def test_no_plan_depends_on_the_order_of_a_set(model, arguments, tmp_path):
    code = TRAIN.replace("GPT(8, 4, 8, 1, 2, dropout=0.1)", model).replace('device="cpu"', arguments)
    for seed in "12":
        run_python("-c", code, MEGANEURA_CACHE=tmp_path / seed, PYTHONHASHSEED=seed)
    assert entry_of(tmp_path / "1") == entry_of(tmp_path / "2")


@pytest.mark.parametrize("arguments", [{"device": "cpu"}, {"device": "gpu", "on_cpu": "optimizer"}], ids=str)
def test_a_cached_plan_trains_reports_dumps_and_profiles_alike(arguments):
    (built, expected), (found, results) = (train(**arguments) for _ in range(2))
    assert_same_bits(results, expected)
    assert not built.report.cached and vars(found.report) == vars(built.report) | {"cached": True}
    assert "by an earlier run" in str(found.report)
    assert found.dump(stage="scheduled") == built.dump(stage="scheduled")
    assert len(found.profile(runs=1).kernels) == built.report.launches
    assert vars(found.report) == vars(built.report) | {"cached": True}


def test_values_and_names_are_not_part_of_a_plan():
    run(nn.Linear(4, 4))
    result, report = run(layer := nn.Linear(4, 4))
    assert report.cached
    assert_close(result, run(layer, device="reference")[0])
    run(lambda x: x * np.array([3.0, 1, 4, 1]))
    result, report = run(lambda y: y * np.array([2.0, 7, 1, 8]))
    assert report.cached
    assert_close(result, X * [2, 7, 1, 8])


def test_similar_functions_are_told_apart():
    a, b = nn.Parameter(X + 1), nn.Parameter(X - 1)
    functions = [
        *(lambda x, y, c=c: x * c for c in (0.5, float(np.nextafter(np.float32(0.5), 1)), np.nan, np.inf)),
        *(lambda x, y, c=c: 1 / mn.where(x > y, x, c) for c in (0.0, -0.0)),
        *(lambda x, y, c=c: x + np.array(c) for c in ([0.0, 1, 2, 3], [0.0, 1, 2, 4], [2.0] * 4, [3.0] * 4)),
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y: (x - y, x + y),
        lambda x, y: (x + y, x - y),
        lambda x, y: x @ a @ a,
        lambda x, y: x @ a @ b,
        lambda x, y: x @ b @ a,
        lambda x, y: x.sum(0),
        lambda x, y: x.sum(1),
        *(lambda x, y, c=c: mn.attention(*[x[None, None]] * 3, causal=c) for c in (False, True)),
        *(lambda x, y, c=c: mn.layer_norm(x, eps=c) for c in (0.1, 0.2)),
    ]
    for function in functions:
        assert_close(run(function, X, X.T)[0], run(function, X, X.T, device="reference")[0])
    np.testing.assert_array_equal(run(functions[1], X, X)[0], X.astype(np.float32) * np.nextafter(np.float32(0.5), 1))


def two_layers(tied=False, frozen=None):
    mn.seed(0)
    layers = [nn.Linear(4, 4, bias=False) for _ in range(2)]
    layers[1].weight = layers[not tied].weight
    if frozen is not None:
        layers[frozen].freeze()
    return nn.Sequential(*layers)


def test_similar_trainers_are_told_apart(plans):
    variants = [
        ({}, {}),
        ({"tied": True}, {}),
        ({"frozen": 0}, {}),
        ({"frozen": 1}, {}),
        ({}, {"optimizer": mn.AdamW(0.1, weight_decay=0.5)}),
        ({}, {"optimizer": mn.AdamW(0.1, betas=(0.5, 0.999))}),
        ({}, {"clip_norm": 0.01}),
        ({}, {"clip_norm": 0.02}),
    ]
    for model, arguments in variants:
        trainer, results = train(two_layers(**model), **arguments)
        assert not trainer.report.cached
        for result, expected in zip(results, train(two_layers(**model), device="reference", **arguments)[1]):
            assert_close(result, expected)
    assert train(two_layers(), mn.AdamW(0.003), seed=5)[0].report.cached  # these are inputs
    assert len(list(plans.iterdir())) == len(variants)


def test_settings_devices_and_versions_are_told_apart(monkeypatch):
    narrow = Cpu(find_compiler(), Cpu(find_compiler()).target.cores + 1)
    limits = [{"memory_limit": n} for n in (10**6, 10**7)]
    variants = [{}, {"optimize": False}, *limits, {"device": "gpu"}, {"device": narrow}]
    assert [run(abs, **x)[1].cached for x in variants * 2] == [False] * len(variants) + [True] * len(variants)
    with pytest.raises(mn.Error, match="memory_limit"):
        run(abs, memory_limit=10)
    monkeypatch.setattr("meganeura.pipeline.cache.build", lambda: "the next version")
    assert not run(abs)[1].cached


def test_an_edited_rule_file_is_noticed(tmp_path):
    path = tmp_path / "mine.egg"
    for op, function, cached in [("abs", np.abs, False), ("neg", np.negative, False), ("abs", np.abs, True)]:
        path.write_text(f'(rewrite (Unary "sin" x) (Unary "{op}" x))')
        result, report = run(mn.sin, rules=[path])
        assert_close(result, function(X))
        assert report.cached == cached and report.rules_fired["mine.egg:1"]
    assert_close(run(mn.sin)[0], np.sin(X))


def test_a_plan_that_met_the_time_limit_is_not_kept(monkeypatch, plans, tmp_path):
    monkeypatch.setattr(engine, "_MOST_SECONDS", 0)
    facts, path = "".join(f"(n {i})" for i in range(100)), tmp_path / "endless.egg"
    body = "(n a) (n b) (n c) (n d) (n e) (n f) (< (+ a (+ b (+ c (+ d (+ e f))))) 0)"
    path.write_text(f"(relation n (i64)) {facts} (rule ({body}) ((n -1)) :ruleset simplify)")
    assert "time limit" in run(lambda x: x * 1 + x, rules=[path])[1].stopped.values() and not plans.exists()


DAMAGES = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "one bit": lambda content: content[:-40] + bytes([content[-40] ^ 1]) + content[-39:],
    "no text": lambda content: b"\xff\n\xfe" * 9,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(damage, plans):
    expected, _ = run(mn.softmax)
    [path] = plans.iterdir()
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    results, reports = zip(run(mn.softmax), run(mn.softmax))
    assert_same_bits(results, [expected] * 2)
    assert [report.cached for report in reports] == [False, True]


def test_an_entry_under_anothers_name_is_rebuilt(plans):
    run(mn.sin)
    [sine] = plans.iterdir()
    run(mn.cos)
    [cosine] = set(plans.iterdir()) - {sine}
    sine.replace(cosine)
    assert_close(run(mn.cos)[0], np.cos(X))


def test_a_cache_that_cannot_be_written_only_costs_time(plans):
    plans.write_text("a file where the folder should be")
    for _ in range(2):
        result, report = run(mn.exp)
        assert_close(result, np.exp(X))
        assert not report.cached
