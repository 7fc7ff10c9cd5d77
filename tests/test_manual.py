"""The manual's code runs, its links are whole, and its site builds."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import meganeura as mn
from meganeura import cli
from tests.support import ROOT, run_python

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def shell(script, folder):
    """Runs it with `meganeura` standing for this checkout."""
    start = f'meganeura() {{ {shlex.quote(sys.executable)} -m meganeura "$@"; }}\n'
    command, environment = (
        ["bash", "-e", "-o", "pipefail", "-c", start + script],
        os.environ | {"PYTHONPATH": str(ROOT)},
    )
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def scripts():
    """Each page's Python. The quick suite runs it up to the first block that downloads a model."""
    for page in PAGES:
        if page.startswith(("docs/reference/", "docs/extending.md")):  # signatures, and changes to the source
            continue
        code = blocks(page, "python")
        quick = list(itertools.takewhile(lambda block: "from_pretrained(" not in block, code))
        if quick:
            yield pytest.param(page, quick, id=page)
        if quick != code:
            yield pytest.param(page, code, id=f"{page}, with downloads", marks=pytest.mark.slow)


@pytest.mark.parametrize(("page", "code"), list(scripts()))
def test_code_in_the_docs(page, code, tmp_path):
    if "chats.jsonl" in read(page):
        (tmp_path / "chats.jsonl").write_text(blocks(page, "json")[0], encoding="utf-8")
    if "photos/cats" in read(page):
        for name, colour in itertools.product(["cats", "dogs"], ["red", "blue"]):
            (tmp_path / "photos" / name).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (60, 40), colour).save(tmp_path / "photos" / name / f"{colour}.jpg")
    if "from_pretrained(" in read(page):  # which is to need neither
        code = ['import sys; sys.modules["torch"] = sys.modules["transformers"] = None', *code]
    run_python("-c", "\n".join(code), cwd=tmp_path)


def test_the_commands_in_the_docs_exist():
    script = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = [shlex.split(line, comments=True) for line in re.findall("^meganeura (.*)", script, re.MULTILINE)]
    assert {"demo", "train", "generate", "report", "compare"} <= {cli._parse(words).command for words in commands}


@pytest.mark.slow
def test_commands_in_the_docs(tmp_path):
    page = "docs/reference/commands.md"
    script, [settings] = "".join(blocks(page, "sh")), blocks(page, "toml")
    (tmp_path / "input.txt").write_text("ROMEO: But soft, what light through yonder window breaks?\n" * 300)
    (tmp_path / "model.py").write_text("from meganeura import nn\nnet = nn.Linear(784, 10)\n")
    (tmp_path / "settings.toml").write_text(settings, encoding="utf-8")
    mn.data.write_shards(tmp_path / "shards", [np.arange(20_000) % 50])
    small = "--steps 3 --layers 1 --context 16"
    lines = [re.sub(r"--steps \d+", small, line) for line in script.splitlines() if "--from" not in line]
    output = shell("\n".join([*lines, f"meganeura train --config settings.toml {small} --run-dir other"]), tmp_path)
    assert "ROMEO:" in output
    assert all(
        (tmp_path / name).stat().st_size
        for name in ["run/report.png", "compare.png", "step.html", "other/events.jsonl"]
    )


@pytest.mark.skipif(not shutil.which("gvpack"), reason="needs Graphviz")
def test_the_command_that_draws_the_picture(tmp_path):
    [script] = blocks("docs/guides/inspect.md", "sh")
    shell(script.replace("examples/layer.py", shlex.quote(str(ROOT / "examples/layer.py"))), tmp_path)
    assert "exp(" in read(tmp_path / "traced.dot") and read(tmp_path / "fused.dot").count("kernel") == 1
    assert (tmp_path / "fusion.png").read_bytes().startswith(b"\x89PNG")


def links(page):
    """The file and the anchor of each relative link."""
    targets = [target.partition("#") for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]
    return [((ROOT / page).parent / path if path else ROOT / page, anchor) for path, _, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    assert [
        (path, name) for path, name in links(page) if not path.exists() or (name and name not in anchors(path))
    ] == []


def test_the_overview_lists_every_page():
    listed = {path for path, _ in links("docs/index.md")}
    assert {ROOT / page for page in PAGES} - listed == {ROOT / "README.md", ROOT / "docs/index.md"}


def test_the_readme_lists_every_guide():
    assert set(ROOT.glob("docs/guides/*.md")) <= {path for path, _ in links("README.md")}


def test_the_site_builds(tmp_path):
    run_python("-c", "import mkdocs.__main__ as main; main.cli()", "build", "--strict", "--site-dir", tmp_path)
    assert "LSTM" in (tmp_path / "search/search_index.json").read_text(encoding="utf-8")


def test_the_dumps_on_the_architecture_page_are_real():
    page, names = "docs/architecture.md", {}
    exec(blocks(page, "python")[0], names)
    for stage in "traced", "differentiated", "simplified", "fused", "scheduled", "source":
        dump = iter(line.partition("  # ")[0].strip() for line in names["trainer"].dump(stage=stage).splitlines())
        [shown] = blocks(page, stage)
        assert not [line for line in shown.splitlines() if line != "…" and line.strip() not in dump]
