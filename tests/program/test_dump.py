import re
import shutil
import subprocess
from functools import cache
from xml.etree import ElementTree

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn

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
    assert report.dispatches == stepped(device).dump(stage="scheduled").count(" kernel(")
    assert 0 < report.dispatches < plain.dispatches / 2
    assert report.peak_bytes >= 4 * (12 + 4 + 3 * 6)  # inputs, weight and moments
    assert report.optimize_seconds > 0
    assert report.rules_fired and min(report.rules_fired.values()) > 0
    assert (plain.rules_fired, plain.optimize_seconds) == ({}, 0)
    assert re.search(rf"^dispatches +{report.dispatches}$", str(report), re.M)
    assert all(name in str(report) for name in report.rules_fired)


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
    [("pdf", "fused", "text, dot"), ("text", "final", "traced, differentiated"), ("dot", "source", "is text")],
)
def test_unknown_format_or_stage(format, stage, message):
    with pytest.raises(mn.Error, match=message):
        stepped("cpu").dump(format, stage)
