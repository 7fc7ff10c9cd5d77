"""A model trains from a wheel, from an editable install, and in place."""

import os
import re
import shlex
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, run_python

TRAIN = """
import site, sys
site.addsitedir(sys.argv[1])
sys.path.insert(0, sys.argv[1])
import numpy as np, meganeura as mn
from meganeura.resources import resource
for device in ("cpu", "gpu"):
    x = np.eye(4)
    history = mn.fit(mn.nn.Linear(4, 4), (x, x), loss=mn.mse_loss, optimizer=mn.SGD(1.0), epochs=100, device=device)
    assert history.loss[-1] < 1e-6 and history.trainer.report.rules_fired
print("trained with", resource("rewrites"), resource("kernels"))
"""


def train(site, elsewhere):
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and Path(path) != ROOT]
    return run_python("-c", TRAIN, site, cwd=elsewhere, PYTHONPATH=os.pathsep.join(others))


def build(kind, folder):
    run_python("-c", f"import sys, hatchling.build as backend; backend.build_{kind}(sys.argv[1])", folder)
    [built] = folder.glob("meganeura-*")
    return built


def files(home, *folders):
    found = (path for folder in folders for path in (home / folder).rglob("*") if path.is_file())
    return {x.relative_to(home).as_posix() for x in found if not {"__pycache__", ".DS_Store"} & set(x.parts)}


@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_installed(kind, tmp_path):
    site = tmp_path / "site"
    with zipfile.ZipFile(build(kind, tmp_path)) as wheel:
        wheel.extractall(site)
    home = site / "meganeura" if kind == "wheel" else ROOT
    assert f"trained with {home / 'rewrites'} {home / 'kernels'}" in train(site, tmp_path)
    if kind == "wheel":
        assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["meganeura"]
        beside = files(ROOT, "kernels", "rewrites") | {"pyproject.toml"}
        assert files(home, ".") == files(ROOT / "meganeura", ".") | beside


def test_the_sdist_holds_what_builds_documents_and_tests_the_package(tmp_path):
    with tarfile.open(build("sdist", tmp_path)) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    loose = {"CHANGELOG.md", "PKG-INFO", "README.md", "mkdocs.yml", "pyproject.toml", ".gitignore"}
    folders = "benchmarks", "docs", "examples", "kernels", "meganeura", "rewrites", "tests", "tools"
    assert names == loose | files(ROOT, *folders)


def test_in_place(tmp_path):
    assert f"trained with {ROOT / 'rewrites'}" in train(ROOT, tmp_path)


def test_importing_opens_nothing():
    heavy = "{'egglog', 'wgpu', 'jinja2', 'rich', 'torch', 'onnx', 'mpi4py', 'meganeura.program'}"
    loaded = f"print(*({heavy} & sys.modules.keys()))"
    code = f"import sys, meganeura; {loaded}; from meganeura import *; {loaded}"
    assert run_python("-c", code).splitlines() == ["", "meganeura.program"]


@pytest.mark.slow
@pytest.mark.parametrize("python", os.environ.get("TEST_PYTHONS", sys.executable).split(os.pathsep))
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_readmes_first_command_and_example_in_a_new_environment(source, python, tmp_path):
    """With no Vulkan driver; and from git also with no C compiler but the extra's. It uses the package index."""

    def run(*command, **changes):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | changes
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    if source == "git":
        url = ROOT.as_uri().replace("file://", "file://localhost")  # the pip of Python 3.11 wants a host
        wanted = f"meganeura[zig] @ git+{url}@{run('git', '-C', ROOT, 'rev-parse', 'HEAD').strip()}"
    else:
        wanted = build(source, tmp_path)
    run(python, "-m", "venv", "new")
    scripts = tmp_path / "new" / ("Scripts" if sys.platform == "win32" else "bin")
    run(scripts / "pip", "install", "--no-compile", wanted)
    bare = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none"))
    bare |= {"MEGANEURA_CACHE": str(tmp_path / "cache")} | ({"PATH": "", "CC": ""} if source == "git" else {})
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    lines = re.search(r"```sh\n(.*?)```", readme, re.DOTALL)[1].splitlines()
    program, *arguments = shlex.split(next(x for x in lines if not x.startswith("pip ")), comments=True)
    output = run(scripts / program, *arguments, **bare)
    first, held_out = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert held_out < first and "warning:" not in output, output
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert "matmul kernel" in run(scripts / "python", "-W", "error::RuntimeWarning", "-c", example, **bare)
    devices = run(scripts / "meganeura", "devices", **bare)
    assert 'for ONNX files, run `pip install "onnx>=' in devices
    assert source != "git" or re.search("compiled by .*ziglang", devices)
