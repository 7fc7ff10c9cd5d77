"""What a notebook shows of a run."""

import os
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from jupyter_client.manager import KernelManager

import meganeura as mn
from tests.optional import needs
from tests.support import ROOT

NAME = "</text><img src=x>&\0"


def drawn(svg):
    """Each panel's texts, and its curves in the units of its axes."""
    panels = []
    for panel in ElementTree.fromstring(svg).findall("{*}g"):
        ticks = {"end": [], "middle": []}
        for x in (x for x in panel.findall("{*}text") if re.fullmatch(r"[-+\d.,e]+", x.text)):
            place = float(x.get("x")) if x.get("text-anchor") == "middle" else float(x.get("y")) - 4
            ticks[x.get("text-anchor")].append((place, float(x.text.replace(",", ""))))
        curves = []
        for line in panel.findall("{*}polyline"):
            places = np.array([point.split(",") for point in line.get("points").split()], float).T
            axes = [np.polyfit(*zip(*ticks[anchor]), 1) for anchor in ("middle", "end")]
            curves.append(np.array(list(map(np.polyval, axes, places))))
        panels.append(([x.text for x in panel.findall("{*}text")], curves))
    return panels


def test_the_curves_agree_with_their_axes():
    validation = [{"loss": 2.5, NAME: 0.25, "step": 2}, {"loss": 1.5, NAME: 0.75, "step": 4}]
    (_, (training, held_out)), (texts, [own]) = drawn(mn.History(None, [3, np.nan, 2, 1], validation)._repr_svg_())
    np.testing.assert_allclose(training, [[1, 3, 4], [3, 2, 1]], atol=0.01)
    np.testing.assert_allclose([held_out, own], [[[2, 4], [2.5, 1.5]], [[2, 4], [0.25, 0.75]]], atol=0.01)
    assert texts[0] == NAME.replace("\0", "?")


@pytest.mark.parametrize(
    ("losses", "text"),
    [
        ([], "no finite values"),
        ([np.inf], "no finite values"),
        ([0.0], "0"),
        ([-3e38, 3e38], "2e+38"),
        ([7.0] * 3, "7"),
        (np.logspace(1, -6, 10**5).tolist(), "0.0001"),
    ],
)
def test_any_history_is_drawn_in_a_few_kilobytes(losses, text):
    svg = mn.History(None, losses)._repr_svg_()
    assert text in drawn(svg)[0][0] and len(svg) < 10_000


def test_progress_shows_a_small_loss_and_no_control_character(capsys):
    w, data = mn.nn.Parameter(0.0), np.full(2, 3e-5)

    def model(x):
        return {"loss": 0 * w + x.mean(), "[b]\x1b[2J": x.sum() * 1e4}

    mn.fit(model, data, validation=data, device="reference", progress=True)
    assert r"validation: loss 3.00e-05  '[b]\x1b[2J' 0.6000  step 1" in capsys.readouterr().err


CELL = """
import meganeura as mn
from tests.train.fit.job import Model, X, Y, train
def named(logits, labels):
    return logits.mean()
named.__name__ = "<b>"
train(None, device="reference", progress=False)
display(Model())
train(None, device="reference", metrics=[named])
"""


def test_a_kernel_shows_progress_the_model_and_the_history(tmp_path):
    needs("ipykernel")
    manager, outputs = KernelManager(connection_file=str(tmp_path / "kernel.json")), []
    manager.start_kernel(cwd=ROOT, env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    try:
        (client := manager.client()).start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(CELL, output_hook=outputs.append, timeout=300)
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    shown = [x for x in outputs if x["msg_type"] not in ("status", "execute_input")]
    kinds = [x["msg_type"] for x in shown]
    assert kinds == ["display_data"] * 2 + ["update_display_data"] * (len(kinds) - 3) + ["execute_result"]
    model, first, *_, last, history = (x["content"]["data"] for x in shown)
    assert "first: Linear" in model["text/plain"] and "compiling" in first["text/html"]
    assert re.search(r'value="12" max="12".*12/12  loss .*\nvalidation: loss .*&lt;b&gt; .*step 12', last["text/html"])
    assert [texts[0] for texts, _ in drawn(history["image/svg+xml"])] == ["loss", "<b>"]
