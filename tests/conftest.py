import builtins
import compileall
import gc
import os
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import meganeura as mn
from meganeura.runtime.cuda import backend, has_card
from tests import optional
from tests.cuda import interpreter
from tests.support import AS_APPLE, GPU, ROOT


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail whatever would be skipped")
    parser.addoption("--compile", action="store_true", help="also compile the kernels that Triton's interpreter runs")


def pytest_configure(config):
    """For the workers, and the many interpreters that tests start."""
    config.addinivalue_line("markers", "posix: needs forks, signals, limits, links or a shell, as Windows lacks them")
    config.addinivalue_line("markers", "linux: needs /proc, or a tool that the tests know only on Linux")
    if not hasattr(config, "workerinput"):
        if AS_APPLE:
            folder = str(ROOT / "tests" / "apple")
            runpy.run_path(f"{folder}/sitecustomize.py")
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the threads of NumPy and PyTorch would spin on a busy core
        if not has_card():
            os.environ["TRITON_INTERPRET"] = "1"
        compileall.compile_dir(Path(mn.__file__).parent, quiet=2)  # even where they may not write bytecode themselves


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all of PyTorch and the tables of cases


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtins, "__import__", optional.import_or_stand_in)
        patch.setattr(optional.StandIn, "collecting", True)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except (Exception, SystemExit) as error:
        optional.skip_if_for_lack_of_a_package(error)
        raise


pytest_runtest_setup = pytest_runtest_call


def _unskipped(report, config):
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}, and --no-skips was given"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _unskipped((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _unskipped((yield), collector.config)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if any(part in item.callspec.id for mark in item.iter_markers("slow_cases") for part in mark.args):
            item.add_marker(pytest.mark.slow)
        for name, system, present in (
            ("posix", "POSIX", os.name == "posix"),
            ("linux", "Linux", sys.platform == "linux"),
        ):
            if item.get_closest_marker(name) and not present:
                item.add_marker(pytest.mark.skip(f"needs {system}"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory, pytestconfig):
    """Tests neither use nor fill the user's cache, unless they are told of one. Workers share theirs."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if hasattr(pytestconfig, "workerinput") else folder
    os.environ.setdefault("MEGANEURA_CACHE", str(folder / "cache"))


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell starts background jobs with Ctrl-C ignored, which the tests of signals would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded():
    mn.seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    """The CPU and a GPU. A machine with no adapter fails the GPU's tests; it does not skip them."""
    return request.param


@pytest.fixture(autouse=True)
def _any_gpu(request):
    if GPU == "cuda":
        request.getfixturevalue("cuda")


@pytest.fixture
def cuda(monkeypatch, pytestconfig):
    """The name "cuda". Where there is no card, it is Triton's interpreter during this test."""
    optional.needs("triton")
    if not has_card():
        monkeypatch.setattr(backend, "cards", lambda: [interpreter.CARD])
        monkeypatch.setattr(backend, "Context", interpreter.InterpretedContext)
        monkeypatch.setattr(interpreter.InterpretedContext, "compiles", pytestconfig.getoption("--compile"))
    return "cuda"


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.slow)], ids=["optimized", "plain"])
def optimize_or_slow(request):
    """For tests that are too long to run twice in the quick suite."""
    return request.param


@pytest.fixture(params=[True, False], ids=["optimized", "plain"])
def optimize(request):
    return request.param
