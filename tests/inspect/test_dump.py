import json
import re
import shutil
import subprocess
from functools import cache
from xml.etree import ElementTree

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura.inspect.dump.repeats import outline
from tests.support import ROOT

NAME = 'a"b</script>*/ (x)'
GRAPH_STAGES = ["traced", "differentiated", "simplified", "fused", "scheduled"]
_LABEL = r'"(?:[^"\\]|\\.)*"'


@cache
def stepped(device, optimize=True):
    g = mn.Graph()
    x, y = g.input(NAME + "\\", (4, 3)), g.input("y\n&lt;é", (4,), "int32")
    logits = g.output(NAME, mn.dropout(x, 0.5) @ g.parameter(NAME, np.zeros((3, 2))))
    g.output("loss", mn.cross_entropy(logits, y))
    trainer = mn.Trainer(g, device=device, optimize=optimize)
    assert float(trainer.step(np.ones((4, 3)), [0, 1, 0, 0])) == pytest.approx(np.log(2))
    return trainer


@pytest.mark.parametrize("stage", GRAPH_STAGES)
def test_text_defines_each_tensor_before_its_use(device, stage):
    text, defined = stepped(device).dump(stage=stage), set()
    assert f"parameter {NAME!r}" in text
    assert "test_dump.py:" in text
    for line in text.splitlines():
        defined |= set(re.findall(r"(%\d+): ", line))
        assert set(re.findall(r"%\d+", line)) <= defined


def test_stages_show_what_was_added():
    trainer = stepped("cpu")
    assert "update" not in trainer.dump(stage="traced")
    assert f"update parameter {NAME!r}" in trainer.dump(stage="differentiated")
    assert "grad(" not in trainer.dump(stage="differentiated")
    assert trainer.dump() == trainer.dump("text", "fused")
    assert "matmul kernel" in trainer.dump()


@pytest.mark.parametrize("stage", GRAPH_STAGES)
def test_dot_is_well_formed(device, stage):
    first, _, *lines, last = stepped(device).dump("dot", stage).splitlines()
    assert (first, last) == ("digraph {", "}")
    nodes = set()
    for line in lines:
        if node := re.fullmatch(rf"  (n\d+) \[label={_LABEL}, fillcolor={_LABEL}\];", line):
            nodes.add(node[1])
        else:
            assert set(re.fullmatch(r"  (n\d+) -> (n\d+);", line).groups()) <= nodes
    assert len(lines) > len(nodes) > 5


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_names_as_they_are():
    svg = subprocess.run(["dot", "-Tsvg"], input=stepped("cpu").dump("dot").encode(), capture_output=True, check=True)
    drawn = "".join(ElementTree.fromstring(svg.stdout).itertext())
    for name in NAME, NAME + "\\", "y\n&lt;é":
        assert repr(name) in drawn


def test_source_has_every_kernel_and_no_name(device):
    source = stepped(device).dump(stage="source")
    assert len(re.findall(r"^// kernel\d+: ", source, re.M)) == stepped(device).report.kernels
    assert ("@compute" in source) == (device == "gpu")
    assert "</script>" not in source


def test_report(device):
    report, plain = stepped(device).report, stepped("reference").report
    assert report.launches == stepped(device).dump(stage="scheduled").count(" kernel(")
    assert 0 < report.dispatches < plain.dispatches / 2
    assert report.peak_bytes >= 4 * (12 + 4 + 3 * 6)  # inputs, weight and moments
    assert report.optimize_seconds > 0
    assert report.rules_fired and min(report.rules_fired.values()) > 0
    assert (plain.rules_fired, plain.optimize_seconds) == ({}, 0)
    assert re.search(rf"^dispatches +{report.dispatches}$", str(report), re.M)
    assert f"of {len(report.rules_fired)} rules" in str(report) and "saturated" not in str(report)


def test_a_chain_is_one_dispatch_unless_optimizing_is_off(device, optimize):
    program = mn.compile(lambda x: mn.tanh(mn.exp(x) + x), device, optimize)
    program(np.zeros(1000))
    assert program.report.dispatches == (1 if optimize else 3)
    assert program.report.peak_bytes >= 4000


def test_dump_is_of_the_shapes_last_run():
    program = mn.compile(nn.Linear(3, 2), "reference")
    with pytest.raises(mn.Error, match="first call"):
        program.dump()
    for rows in 5, 7, 5:
        program(np.zeros((rows, 3)))
        assert f"float32[{rows},3] = input 'x'" in program.dump()


def test_a_graph_needs_no_call_to_be_dumped():
    g = mn.Graph()
    g.output("loss", (g.input("x", (3,)) * g.parameter("w", np.ones(3))).sum())
    trainer = mn.Trainer(g, optimizer=mn.SGD(1), device="reference")
    assert "output 'loss'" in mn.compile(g, "reference").dump()
    assert "update parameter 'w'" in trainer.dump()
    trainer.step([1, 2, 3])
    assert g.state_dict()["w"].tolist() == [0, -1, -2]


@pytest.mark.parametrize(
    ("format", "stage", "message"),
    [("pdf", "fused", "text, dot"), ("text", "final", "traced, differentiated"), ("dot", "source", "text, json, html")],
)
def test_unknown_format_or_stage(format, stage, message):
    with pytest.raises(mn.Error, match=message):
        stepped("cpu").dump(format, stage)


@pytest.mark.parametrize("format", ["text", "json", "html"])
def test_the_reference_device_has_no_source(format):
    with pytest.raises(mn.Error, match="compiles kernels"):
        stepped("reference").dump(format, "source")


def loaded(program, stage):
    return json.loads(program.dump("json", stage), parse_constant=pytest.fail)


def flattened(items):
    turns = ([[x]] if isinstance(x, int) else map(flattened, x["repeat"]) for x in items)
    return [item for repeat in turns for turn in repeat for item in turn]


def turns_of(items):
    return [len(x["repeat"]) for x in items if isinstance(x, dict)]


def assert_consistent(document):
    ops, kernels = document["graph"]["ops"], document.get("kernels", [])
    assert all(child < i for i, op in enumerate(ops) for child in op["inputs"])
    drawn = flattened(document["graph"]["outline"])
    assert drawn == sorted(set(drawn)) and {x["op"] for x in document["graph"]["results"]} <= set(drawn)
    for i, kernel in enumerate(kernels):
        assert all(earlier < i for earlier in kernel["after"])
        written = {op for earlier in kernel["after"] for op in kernels[earlier]["writes"]}
        assert all(op in written or "name" in ops[op] for op in kernel["reads"])
        assert kernel["seconds"] > 0 and kernel["bytes"] > 0 and kernel["code"] < len(document["code"])
    if kernels:
        computed = {op for kernel in kernels for op in kernel["ops"]}
        assert computed == {i for i, op in enumerate(ops) if "name" not in op and "alias" not in op}
        assert sorted(i for x in kernels for i in x["results"]) == list(range(len(document["graph"]["results"])))
        order = flattened(document["outline"])
        if "packs" in document:
            order = [kernel for i in order for kernel in flattened(document["packs"][i]["outline"])]
        assert order == list(range(len(kernels)))


@pytest.mark.parametrize("stage", [*GRAPH_STAGES, "source"])
def test_json(device, stage):
    document = loaded(stepped(device), stage)
    assert (document["format"], document["version"], document["stage"]) == ("meganeura dump", 1, stage)
    assert {NAME, NAME + "\\"} <= {op.get("name") for op in document["graph"]["ops"]}
    assert any(line["file"] == __file__ and "mn.dropout(x, 0.5)" in line["text"] for line in document["lines"])
    assert ("before" in document) == (stage != "traced")
    assert_consistent(document)


def test_json_agrees_with_the_source_and_the_report(device):
    trainer = stepped(device)
    document = loaded(trainer, "scheduled")
    texts = [f"// {code['name']}: {code['archetype']}\n{code['text']}" for code in document["code"]]
    assert "\n\n".join(texts) == trainer.dump(stage="source")
    assert len(document["kernels"]) == trainer.report.launches
    assert document["rules_fired"] == trainer.report.rules_fired


def test_every_field_is_documented():
    def fields(x):
        children = x.values() if isinstance(x, dict) else x if isinstance(x, list) else ()
        return set(x if isinstance(x, dict) else ()).union(*map(fields, children))

    documents = [loaded(stepped("cpu"), stage) | {"rules_fired": 0, "stopped": 0} for stage in GRAPH_STAGES]
    page = (ROOT / "docs/reference/files.md").read_text(encoding="utf-8")
    assert fields(documents) <= set(re.findall(r"`(\w+)`", page.partition("## Dumps as JSON")[2]))


def test_json_is_strict_about_numbers_that_are_not_finite():
    program = mn.compile(lambda x: mn.where(x > 0, x + np.inf, np.nan), "reference")
    program(np.ones(3))
    document = loaded(program, "fused")
    assert {"inf", "nan"} <= {text for op in document["graph"]["ops"] for text in op["attributes"]}
    assert {code["text"] for code in document["code"]} == {None}


def test_json_of_kernels_that_only_copy():
    a, b = nn.Buffer(np.zeros(3)), nn.Buffer(np.ones(3))

    def swap(x):
        first, second = a * 1, b * 1
        a.assign(second), b.assign(first)
        return x

    program = mn.compile(swap, "cpu")
    program(np.ones(3))
    for stage in "fused", "scheduled":
        assert_consistent(loaded(program, stage))


@pytest.mark.parametrize("format", ["text", "dot"])
def test_packs_are_shown(format):
    trainer = stepped("cpu")
    sizes = [len(pack["kernels"]) for pack in loaded(trainer, "scheduled")["packs"]]
    assert len(sizes) == trainer.report.dispatches and max(sizes) > 1
    shown = re.findall(r" in pack (\d+)(?: \((\d+) side by side\))?", trainer.dump(format, "scheduled"))
    assert [(int(i), int(n or 1)) for i, n in shown] == [(i, n) for i, n in enumerate(sizes) for _ in range(n)]


def test_json_has_the_transfers():
    trainer = mn.Trainer(nn.Linear(3, 2), loss=mn.mse_loss, device="gpu", on_cpu=["optimizer"])
    trainer.step(np.ones((4, 3)), np.ones((4, 2)))
    document = loaded(trainer, "scheduled")
    assert sum(x["bytes"] for pack in document["packs"] for x in pack["transfers"]) == trainer.report.transfer_bytes > 0
    assert {pack["device"] for pack in document["packs"]} == {"cpu", document["device"]}
    assert_consistent(document)


def deep(**options):
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.ReLU())))
    trainer = mn.Trainer(model, loss=mn.mse_loss, optimizer=mn.SGD(0.1), device="cpu", **options)
    trainer.step(np.ones((512, 16)), np.ones((512, 16)))
    return trainer


def test_layers_are_repeats():
    trainer = deep()
    assert turns_of(loaded(trainer, "traced")["graph"]["outline"]) == [12]
    # Forward, backward and updates.
    assert sum(turns >= 10 for turns in turns_of(loaded(trainer, "fused")["outline"])) >= 3


def test_json_of_kernels_that_run_again():
    trainer = deep(memory_limit=int(0.8 * deep().report.peak_bytes))
    fused, scheduled = loaded(trainer, "fused"), loaded(trainer, "scheduled")
    assert len(scheduled["kernels"]) > len(fused["kernels"])
    assert_consistent(fused)
    assert_consistent(scheduled)


@pytest.mark.parametrize(
    ("signs", "expected"),
    [
        ("", ""),
        ("abcabc", "abcabc"),  # too short to be worth a fold
        ("xabcabcabcaby", "x(abc)3aby"),
        ("abbbbbbbc" * 3, "(a(b)7c)3"),
        ("ab" * 5 + "c" + "bc" * 5, "(ab)4a(bc)6"),  # where two overlap, the longer stays whole
        ("abcabc.abc..abc", "(abc)4"),  # a dot has no signature
    ],
)
def test_repeats(signs, expected):
    def written(items):
        return "".join(
            signs[x] if isinstance(x, int) else f"({written(x['repeat'][0])}){len(x['repeat'])}" for x in items
        )

    found = outline({i: None if sign == "." else sign for i, sign in enumerate(signs)})
    assert written(found) == expected
    assert flattened(found) == list(range(len(signs)))
