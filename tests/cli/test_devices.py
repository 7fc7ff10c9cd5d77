"""`meganeura devices` says what there is, and its check notices a device that is wrong, crashes or hangs."""

import getpass
import re
import shlex
import subprocess
import sys
import tomllib

import numpy as np
import psutil
import pytest
from packaging.requirements import Requirement

from meganeura import resources, runtime
from meganeura.cli import main
from meganeura.cli.devices import checks, report, worker
from meganeura.ir.op import OPS
from meganeura.runtime import interpreter
from tests.support import GPU, ROOT, archetypes, run_python

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]


def test_the_devices_are_listed(capsys):
    main(["devices"])
    output = capsys.readouterr().out
    assert re.search(r"^gpu:0 +.*\(\w+, ", output, re.M) and re.search("^auto +([cg]pu|cuda)", output, re.M)
    assert "compiled by" in output


def test_the_report_names_each_driver(cuda):
    for device, fact in ("cuda", "driver"), ("gpu", "driver"), ("cpu", "compiler"):
        passed, rows = worker.answer(device, report.OPEN)
        assert passed and re.search(r"\d", dict(rows)[fact]) and "max_buffers" in dict(rows)["limits"], rows


@pytest.mark.linux
def test_a_bare_machine_gets_advice(tmp_path):
    hidden = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], tmp_path / "none")
    bare = run_python("-m", "meganeura", "devices", CC="no-such-cc", CUDA_VISIBLE_DEVICES="", **hidden)
    assert "install its Vulkan" in bare and "Install gcc" in bare and re.search(r"^auto +cpu \(NumPy", bare, re.M)


def test_each_extra_that_is_too_old_gets_a_command_for_its_packages(monkeypatch, capsys):
    monkeypatch.setattr(resources, "installed_version", lambda name: "0.0.1")
    main(["devices"])
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.partition("\nextras\n")[2].splitlines())
    assert rows.keys() == EXTRAS.keys() - {"bench", "dev", "docs", "test", "test-all"}
    for name, text in rows.items():
        if name == "cuda" and sys.platform != "linux":
            assert text == "not for this system"
            continue
        pip, install, *packages = shlex.split(text.split("`")[1])
        assert (pip, install) == ("pip", "install")
        assert list(map(Requirement, packages)) == [Requirement(x.partition(";")[0]) for x in EXTRAS[name]]


@pytest.fixture
def numpy_cpu(monkeypatch):
    """It needs no compiling."""
    monkeypatch.setattr(runtime, "find_compiler", lambda: None)
    monkeypatch.setattr(runtime, "_numpy", lambda: interpreter.Interpreter("cpu (NumPy)", np.float32))


@pytest.mark.parametrize("name", [name for name in checks.CHECKS if name != "bfloat16"])
def test_each_check_notices_one_wrong_number(name, numpy_cpu, monkeypatch, rng):
    assert worker.answer("cpu", name).passed

    def evaluate(roots, leaf, precision, right=interpreter.evaluate):
        for value in map(np.array, right(roots, leaf, precision)):
            if precision is np.float32 and value.dtype.kind == "f":
                value.flat[np.nan_to_num(abs(value), posinf=0).argmax()] *= rng.uniform(0.98, 0.99)
            yield value

    monkeypatch.setattr(interpreter, "evaluate", evaluate)
    passed, rows = worker.answer("cpu", name)
    assert not passed and re.match("FAILED: .* is .*, not .*; error", rows[0][1])


@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        ([np.nan, np.inf, 1.000001], [np.nan, np.inf, 1], True),
        ([np.nan, 1], [1.0, 1], False),
        ([0.0, 1], [np.nan, 1], False),
        ([3e38, 1], [np.inf, 1], False),
        ([-np.inf, 1], [np.inf, 1], False),
        ([10**6 + 1], [10**6], False),
    ],
)
def test_special_values_and_integers_must_be_exact(actual, expected, passes):
    assert checks._deviation("x", actual, expected, 2e-5).passes == passes


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs those checks in a worker that starts with that code. It gives the exit status and the report."""

    def run(names, *devices, code=""):
        start = "import os, sys\nfrom meganeura.cli.devices import checks, listing, worker"
        monkeypatch.setattr(report, "_WORKER", ["-c", f"{start}\n{code}\nworker.main(*sys.argv[1:])"])
        monkeypatch.setattr(report, "CHECKS", names)
        try:
            main(["devices", "--check", *devices])
        except SystemExit as end:
            return end.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return run


def test_a_compiler_with_a_wrong_sine_is_found(check, monkeypatch):
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    monkeypatch.setenv("CC", join([*runtime.find_compiler().command, "-Dsinf=cosf"]))
    status, output = check(["functions"], "cpu")
    assert status == 1 and re.findall(r"functions +FAILED: (\w+)\(", output) == ["sin"]
    assert output.endswith("FAILED: cpu\n")


CRASHES = """
def crash(*_):
    print("last words from", os.path.expanduser("~/driver"), end="")
    os._exit(7)
listing.adapters = checks.CHECKS["map"] = crash
listing.cards = list
worker.open_device = lambda name, real=worker.open_device: real("reference")
checks.CHECKS["sort"] = lambda device, real=checks.CHECKS["sort"]: real("reference")
"""


def test_the_report_goes_on_after_a_crash(check):
    status, output = check(["map", "sort"], code=CRASHES)
    assert re.findall(r"(\w+) +FAILED: the process ended with status 7", output) == ["gpu", "map"]
    assert re.search("sort +ok", output) and "last words from ~/driver" in output
    assert status == 1 and output.endswith("FAILED: the listing of gpu, cpu\n")


def test_a_device_that_hangs_is_ended_and_the_next_is_tried(check, monkeypatch):
    monkeypatch.setattr(report, "_PATIENCE", 0.1)
    before = set(psutil.Process().children())
    status, output = check(["map", "sort"], "gpu", "cpu", code="import threading; threading.Event().wait()")
    assert status == 1 and len(re.findall("open +FAILED: no answer .*\n +not run +map, sort", output)) == 2
    assert not psutil.wait_procs(set(psutil.Process().children()) - before, 60)[1]


@pytest.mark.parametrize(
    ("home", "text", "expected"),
    [
        ("/home/ann", "/home/ann/bin/cc, /tmp/pytest-of-ann, channel", "~/bin/cc, /tmp/pytest-of-USER, channel"),
        ("C:\\Users\\Zoë O'Neil", shlex.quote("c:/users/zoë o'neil/cc"), "'~/cc'"),
        ("C:\\Users\\Zoë O'Neil", repr("C:\\Users\\Zoë O'Neil\\cc"), '"~\\\\cc"'),
        ("C:\\Users\\Zoë O'Neil", "C:\\Users\\ZOONEI~1\\Temp", "C:\\Users\\~\\Temp"),
        ("/", "/usr/bin/cc", "/usr/bin/cc"),
    ],
)
def test_the_report_names_no_user(home, text, expected, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, home)
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    assert report.anonymous(text) == expected


@pytest.mark.slow
def test_the_checks_reach_every_archetype(monkeypatch):
    programs = []

    def compile(function, device, real=checks.compile, **settings):
        program = real(function, device, **settings)
        programs.extend([program] * (device != "reference"))
        return program

    monkeypatch.setattr(checks, "compile", compile)
    assert all(worker.answer("cpu", name).passed for name in checks.CHECKS)
    expected = {op.archetype or "map" for op in OPS.values()} | {"columns"}
    assert {name for program in programs for name in archetypes(program)} == expected


@pytest.mark.slow
def test_the_devices_here_pass():
    output = run_python("-m", "meganeura", "devices", "--check", "cpu", GPU)
    assert output.endswith("All checks passed.\n")
    assert all(len(re.findall(f"^  {name} +(ok|not on)", output, re.M)) == 2 for name in checks.CHECKS)
