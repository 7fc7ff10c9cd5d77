"""What must hold on every system. wine.py runs it for Windows."""

import json

import numpy as np
import pytest

from tests.support import GPU, assert_close, assert_same_bits, finish, start_python
from tests.train.fit import job

WIDTH = 2048  # so that kernels have a task for each thread
SCRIPT = """
import json, sys
from meganeura.runtime.cpu.backend import _CpuLauncher
from tests.train.fit import job
threads, launch = [0], _CpuLauncher.launch
_CpuLauncher.launch = lambda self, packs: threads.append(self._threads) or launch(self, packs)
job.main(sys.argv[1], **json.loads(sys.argv[2]))
print("threads", max(threads))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("device", "threads"), [("cpu", 3), (GPU, None)])
def test_a_killed_run_resumes_to_the_same_bits(device, threads, tmp_path):
    (home := tmp_path / "mes données").mkdir()

    def run(name, **settings):
        settings = json.dumps({"device": device, "threads": threads, "width": WIDTH, **settings})
        places = {"MEGANEURA_CACHE": home / "cache", "TMPDIR": home, "TMP": home}
        return finish(start_python("-c", SCRIPT, home / name, settings, **places))

    status, output = run("whole")
    assert status == 0 and f"threads {threads or 0}" in output, output
    status, output = run("killed", die_in=["checkpoint", 1])
    assert status and "Traceback" not in output, output
    assert [x.name for x in (home / "killed").glob("step-*")] == ["step-00000004.safetensors"]
    status, output = run("killed", resume=True)
    assert status == 0 and output.split()[0] == "5", output

    with np.load(home / "whole.0.npz") as whole, np.load(home / "killed.0.npz") as resumed:
        assert_same_bits(resumed.values(), whole.values())
        expected = job.train(None, WIDTH, device="reference", steps=3).loss
        assert_close(whole["loss"][:3], expected, 1e-3)
    assert job.figures(home / "killed") == job.figures(home / "whole")
    assert not list((home / "killed").glob(".partial*"))
