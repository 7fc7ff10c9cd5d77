"""The HTML dump, in a real browser."""

import json
import re
import runpy
import shutil
from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import meganeura as mn
from tests.inspect.test_dump import flattened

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
    trainer = mn.Trainer(g, optimizer=mn.SGD(0.1), device="cpu", rules=[folder / "own.egg"])
    return SimpleNamespace(dump=cache(trainer.dump))


@pytest.fixture(scope="module")
def gpt():
    trainer = mn.Trainer(mn.models.GPT(20, 8, 16, layers=5, heads=2), mn.cross_entropy, mn.SGD(0.1), device="cpu")
    trainer.step(*np.ones((2, 2, 8), int))
    return SimpleNamespace(dump=cache(trainer.dump))


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since a new window costs more than most of them. With what it has loaded and logged."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-gpu"]
        page, requests, messages = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(error.stack))
        yield page, requests, messages


@pytest.fixture
def opened(tab, trainer, tmp_path):
    """Opens a stage's page, which must then load nothing, log nothing and take no text for markup."""
    (page, requests, messages), path = tab, tmp_path / "dump.html"
    requests.clear(), messages.clear()

    def open_stage(stage, program=trainer):
        path.write_text(program.dump("html", stage), encoding="utf-8")
        page.goto(path.as_uri())
        page.wait_for_selector("#details h2")
        return page

    yield open_stage
    assert (page.locator("img").count(), set(requests), messages) == (0, {path.as_uri()}, [])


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
    assert {"matmul", "tanh"} <= set(page.locator("#before .op.chosen .name").all_text_contents())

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
    assert page.locator(".pane:visible").count() == panes
    assert bool(page.locator(".pack").count()) == (stage in ("scheduled", "source"))
    page.locator(".pane:visible").last.locator(".op, .kernel").filter(has_text="matmul").first.click()
    assert LINE in page.locator("#details .lines").text_content()


@pytest.mark.parametrize("stage", ["fused", "scheduled"])
def test_a_loop_is_drawn(opened, stage):
    def last(xs, w):
        def step(h, x):
            return (h := mn.tanh(mn.tanh(h @ w + x) @ w)), h

        return mn.scan(step, xs[0], xs)[0]

    (program := mn.compile(last, "cpu"))(np.ones((3, 2, 4)), np.eye(4))
    page = opened(stage, program)
    boxes = [x.bounding_box() for x in page.locator("#after .kernel").all()]
    assert len({(x["x"], x["y"]) for x in boxes}) == len(json.loads(program.dump("json", stage))["kernels"])


def text(page, selector):
    return page.locator(f"#details {selector}").text_content()


def test_what_went_is_marked_with_its_rule_in_words(opened, gpt):
    page = opened("fused", gpt)
    before = json.loads(gpt.dump("json", "differentiated"))["graph"]
    assert f"{len(flattened(before['outline'])):,} ops, " in page.locator("#before h2").text_content()
    assert "a @ b.T reads b transposed" in text(page, ".rewrites")
    gone = page.locator("#before .op.removed", has_text="blocks.0.up.weight").first
    assert "transpose" in gone.text_content() and "✕ transpose-into-right" in gone.text_content()
    gone.click()
    assert "Removed" in text(page, ".fate") and "a @ b.T reads b transposed" in text(page, ".rules")
    assert "forward of blocks.0.up" in text(page, ".works")
    page.locator("#details .rules button").first.click()
    assert "matmul.egg:" in text(page, "h2") and "blocks.0.up" in text(page, ".gone")

    page.get_by_role("button", name="simplified").click()
    assert page.locator("#simplified .op").first.is_visible() and not page.locator("#before").is_visible()
    assert page.locator("#simplified .removed").count() == 0


def test_a_recognised_formula_is_marked_and_names_its_rule(opened):
    (program := mn.compile(lambda x: x / (1 + mn.exp(-x)), "cpu"))(np.ones(4))
    page = opened("differentiated", program)
    assert page.locator("#before .op.removed .name").all_text_contents() == ["neg", "exp", "add"]
    assert "silu" in text(page, ".rewrites")
    page = opened("simplified", program)
    page.locator("#before .op", has_text="silu").click()
    assert "silu" in text(page, ".makers")


def test_a_weight_in_a_folded_layer_is_found_with_its_readers(opened, gpt):
    page, name = opened("fused", gpt), "blocks.3.attention.proj.weight"
    assert page.locator("svg", has_text=name).count() == 0
    page.keyboard.press("/")
    page.keyboard.insert_text(name[:-2])
    page.keyboard.type(name[-2:])
    assert page.locator("#details .hits button").first.text_content() == name
    page.keyboard.press("Enter")
    readers = [line for line in gpt.dump().splitlines() if re.search(rf"kernel\(.*{tensor_of(gpt, name)}\b", line)]
    assert page.locator("#details .readers .row").count() == len(readers) == 3
    for work in "forward of blocks.3.attention.proj", "gradient of blocks.3.attention.proj", f"update of {name}":
        assert work in text(page, ".readers")
    assert page.locator(".repeat.open").count() == 0
    expect(page.locator("#after .kernel.chosen", has_text=name).first).to_be_in_viewport()


def tensor_of(program, name):
    return re.search(rf"(%\d+): \S+ = parameter '{name}'", program.dump())[1]


@pytest.mark.slow
def test_layers_ops_and_kernels_are_found(opened, gpt):
    page = opened("scheduled", gpt)
    for words, title, expected in [
        ("blocks.4.up", "blocks.4.up", "update of blocks.4.up.weight"),
        ("KERNEL2", "kernel2", "predicted"),
        ("removed transpose blocks.2.down gradient", "transpose", "gradient of blocks.2.down"),
    ]:
        page.get_by_role("searchbox").fill(words)
        page.locator("#details .hits button").first.click()
        assert text(page, "h2 b") == title and expected in text(page, "> div")
        expect(page.locator("#before .op.chosen, #after .kernel.chosen").first).to_be_attached()
    page.get_by_role("searchbox").fill("<img src=x> (")
    assert "Nothing found" in text(page, "> div")


def test_names_stay_text_in_a_search_and_in_the_address(opened):
    page = opened("fused")
    page.get_by_role("searchbox").fill(f"{NAME}7")
    page.keyboard.press("Enter")
    page.reload()
    assert text(page, "h2 b") == f"{NAME}7" and f"update of {NAME}7" in text(page, ".writers")


@pytest.mark.slow
def test_a_kernel_defines_every_id_that_it_uses(opened, gpt):
    page = opened("fused", gpt)
    for code in range(len(json.loads(gpt.dump("json"))["code"])):
        page.evaluate("address => location.hash = address", f"kernel={code}.1")
        expect(page.locator("#details h2 b")).to_have_text(f"kernel{code}")
        defined = page.locator("#details .ops td:first-child").all_text_contents()
        used = re.findall(r"%\d+", text(page, ".ops") + text(page, ".data"))
        assert set(used) == set(defined) and len(set(defined)) == len(defined)


def test_code_has_the_whole_window_and_the_arrow_keys(opened):
    page = opened("fused")
    page.locator("#after .kernel.matmul").first.click()
    name, box = text(page, "h2 b"), page.locator("#details pre")
    box.click()
    page.keyboard.press("ArrowRight")
    expect(box).not_to_have_js_property("scrollLeft", 0)
    page.get_by_role("button", name="full window").click()
    assert page.locator("dialog pre").text_content() == box.text_content()
    assert page.locator("dialog pre").bounding_box()["width"] > 0.9 * page.viewport_size["width"]
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    assert text(page, "h2 b") == name


def test_reload_and_back_keep_the_choice(opened):
    page, headings = opened("fused"), []
    for i in 0, 1:
        page.locator("#after .kernel").nth(i).click()
        headings.append(text(page, "h2"))
    assert headings[0] != headings[1]
    page.reload()
    expect(page.locator("#details h2")).to_have_text(headings[1])
    assert page.locator("#after .kernel.chosen").count() == 1
    for heading in headings[0], "Overview":
        page.go_back()
        expect(page.locator("#details h2")).to_have_text(heading)
    page.go_forward()
    expect(page.locator("#details h2")).to_have_text(headings[0])
    page.evaluate("location.hash = 'kernel=999.%'")
    expect(page.locator("#details h2")).to_have_text("Overview")


def test_more_opens(opened, gpt):
    page = opened("fused", gpt)
    page.get_by_role("searchbox").fill("weight")
    hits = page.locator("#details .hits").first
    shown, more = hits.locator(".row").count(), int(hits.locator(".more").text_content().split()[1])
    hits.locator(".more").click()
    assert hits.locator(".row").count() == shown + more and hits.locator(".more").count() == 0

    kernels = json.loads(gpt.dump("json"))["kernels"]
    [(first, readers)] = Counter(i for kernel in kernels for i in kernel["after"]).most_common(1)
    run = sum(x["code"] == kernels[first]["code"] for x in kernels[: first + 1])
    page.evaluate("address => location.hash = address", f"kernel={kernels[first]['code']}.{run}")
    row = page.locator("#details .data tr", has_text="before")
    row.get_by_role("button", name=f"and {readers - 12} more").click()
    assert row.locator("button").count() == readers


def test_the_zoom_is_reset(opened):
    pane = opened("fused").locator("#after")
    width = pane.locator("svg").get_attribute("width")
    for label in "zoom in", "zoom in", "zoom out":
        pane.get_by_label(label).click()
    assert int(pane.locator("svg").get_attribute("width")) > int(width)
    pane.get_by_label("reset the zoom").click()
    assert pane.locator("svg").get_attribute("width") == width


def test_a_notebook_draws_the_page_and_prints_the_text(opened, tab, trainer):
    from IPython.core.formatters import DisplayFormatter

    shown = DisplayFormatter().format
    assert shown(trainer.dump())[0] == {"text/plain": trainer.dump()}
    outputs = shown(trainer.dump("html"))[0]
    assert len(outputs["text/plain"]) < 100
    tab[0].context.new_cdp_session(tab[0]).send("Page.resetNavigationHistory")  # its length stops at 50
    page = opened("fused")
    page.set_content(f"<p>A cell</p>{outputs['text/html']}<p style='height: 2000px'>The next</p>")
    frame, entries = page.frame_locator("iframe"), page.evaluate("history.length")
    frame.get_by_role("searchbox").fill(f"{NAME}11")
    frame.get_by_role("searchbox").press("Enter")
    expect(frame.locator("#details h2 b")).to_have_text(f"{NAME}11")
    assert page.evaluate("[history.length, scrollY, getComputedStyle(document.body).display]") == [entries, 0, "block"]
