"""A model trains from a wheel, from an editable install, and in place."""

import os
import re
import subprocess
import sys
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


@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_installed(kind, tmp_path):
    run_python("-c", f"import sys, hatchling.build as backend; backend.build_{kind}(sys.argv[1])", tmp_path)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    home = site / "meganeura" if kind == "wheel" else ROOT
    assert f"trained with {home / 'rewrites'} {home / 'kernels'}" in train(site, tmp_path)
    if kind == "wheel":
        assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["meganeura"]
        assert (home / "py.typed").exists()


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
def test_the_readmes_example_in_a_new_environment(source, python, tmp_path):
    """With no GPU driver; and from git also with no C compiler but the extra's. It installs from the package index."""

    def run(*command, **changes):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | changes
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    if source == "git":
        url = ROOT.as_uri().replace("file://", "file://localhost")  # the pip of Python 3.11 wants a host
        wanted = f"meganeura[zig] @ git+{url}@{run('git', '-C', ROOT, 'rev-parse', 'HEAD').strip()}"
    else:
        run_python("-c", f"import sys, hatchling.build as backend; backend.build_{source}(sys.argv[1])", tmp_path)
        [wanted] = tmp_path.glob("meganeura-*")
    run(python, "-m", "venv", "new")
    run(tmp_path / "new/bin/pip", "install", wanted)
    bare = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none"))
    bare |= {"MEGANEURA_CACHE": str(tmp_path / "cache")} | ({"PATH": "", "CC": ""} if source == "git" else {})
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    output = run(tmp_path / "new/bin/python", "-W", "error::RuntimeWarning", "-c", example, **bare)
    assert "matmul kernel" in output
    devices = run(tmp_path / "new/bin/meganeura", "devices", **bare)
    assert ("ziglang" in devices) == (source == "git") and re.search("^auto +cpu$", devices, re.MULTILINE)
