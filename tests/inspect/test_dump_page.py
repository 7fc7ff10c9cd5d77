"""The HTML dump, in a real browser."""

import runpy
import shutil

import numpy as np
import pytest

import meganeura as mn

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

NAME = 'a"b</script>*/ (x)'
FILE = "<img src=x>&amp;'.py"
LINE = "x = mn.tanh(mn.abs(mn.abs(x @ w) + 1))  # </script><img src=x> <!-- $data"
RULE = "</script><img src=x>"
LAYERS = 12


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / FILE).write_text(f"import meganeura as mn\ndef layer(x, w):\n    {LINE}\n    return x\n")
    (folder / "own.egg").write_text(f'(rewrite (Unary "tanh" (Unary "abs" x)) (Unary "tanh" x) :name "{RULE}")')
    layer = runpy.run_path(str(folder / FILE))["layer"]
    g = mn.Graph()
    x = g.input("x", (4, 8))
    for i in range(LAYERS):
        x = layer(x, g.parameter(f"{NAME}{i}", np.eye(8)))
    g.output("loss", x.sum())
    return mn.Trainer(g, optimizer=mn.SGD(0.1), device="cpu", rules=[folder / "own.egg"])


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])


@pytest.fixture
def opened(browser, trainer, tmp_path):
    """Opens a stage's page, which must then load nothing, log nothing and take no text for markup."""
    page, path = browser.new_page(), tmp_path / "dump.html"
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(error.stack))

    def open_stage(stage):
        path.write_text(trainer.dump("html", stage), encoding="utf-8")
        page.goto(path.as_uri())
        page.wait_for_selector("#details h2")
        return page

    yield open_stage
    assert (requests, messages, page.locator("img").count()) == ([path.as_uri()], [], 0)
    page.close()


def test_a_kernel_shows_its_ops_lines_rules_cost_and_code(opened, trainer):
    page = opened("fused")
    before, after = (page.locator(side).bounding_box() for side in ("#before", "#after"))
    assert before["y"] == after["y"] and before["x"] + before["width"] <= after["x"]
    kernel = page.locator("#after .kernel.matmul").first
    assert f"{NAME}0" in kernel.text_content()
    kernel.click()

    def shown(section):
        return page.locator(f"#details .{section}").text_content()

    assert f"matmul(x, {NAME}0" in shown("ops") and "tanh(" in shown("ops")
    assert f"{FILE}:3{LINE}" in shown("lines")
    assert RULE in shown("rules") and "fuse-matmul" in shown("rules")
    assert "µs" in shown("cost") and "FLOP" in shown("cost")
    code = page.locator("#details pre").text_content()
    assert page.locator("#details h2 b").text_content() in code and code in trainer.dump(stage="source")
    assert page.locator("#before .op.chosen").count() == page.locator("#details .ops tr").count()

    page.keyboard.press("Escape")
    assert page.locator(".chosen").count() == 0
    page.locator("#before .op", has_text="matmul").first.click()
    assert "chosen" in kernel.get_attribute("class")


def test_layers_fold_and_unfold(opened):
    page = opened("fused")
    repeat = page.locator("#after .repeat").first
    kernels, toggle = repeat.locator(".kernel"), repeat.locator(".toggle")
    turns, folded, first = int(toggle.text_content().split()[1]), kernels.count(), kernels.first.text_content()
    assert LAYERS - 2 <= turns <= LAYERS
    repeat.locator(".next").click()
    assert kernels.count() == folded and kernels.first.text_content() != first
    toggle.click()
    assert kernels.count() == turns * folded
    toggle.click()
    assert kernels.count() == folded
    for _ in range(8):  # into a turn that is not shown
        page.keyboard.press("ArrowRight")
    assert repeat.locator(".kernel.chosen").count() == 1


@pytest.mark.parametrize(
    ("stage", "panes"), [("traced", 1), ("differentiated", 2), ("simplified", 2), ("scheduled", 2), ("source", 1)]
)
def test_the_other_stages(opened, stage, panes):
    page = opened(stage)
    assert page.locator(".pane").count() == panes
    assert bool(page.locator(".pack").count()) == (stage in ("scheduled", "source"))
    page.locator(".pane").last.locator(".op, .kernel").filter(has_text="matmul").first.click()
    assert LINE in page.locator("#details .lines").text_content()
