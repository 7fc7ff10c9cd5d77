"""Runs tests with a Windows Python under Wine: python -m tests.platforms.wine FOLDER [PYTEST ARGUMENTS]

By default it runs tests/platforms/test_resume.py. The first use installs Python and the dependencies in FOLDER. It
needs micromamba, the extra `zig`, and Debian's wine, wine64, xvfb, xauth and mesa-vulkan-drivers on x86-64.

zig does not start under Wine 8. So $CC there is relay.py, whose commands this process runs with zig as a
cross-compiler, or with the one that $CC names here, such as x86_64-w64-mingw32-gcc.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement

from meganeura.runtime.cpu.compiler import Compiler
from tests.support import ROOT

ZIG = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
# Rust's libraries take random bytes from a DLL that Wine 8 lacks.
RANDOM = """
unsigned char SystemFunction036(void *, unsigned);
EXPORT int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
"""
# Wine starts its desktop from the first process that needs it, as Vulkan does. If that were a test's child, the desktop
# would keep the child's output open, and the test would wait for ever.
PYTEST = "import ctypes, sys, pytest; ctypes.windll.user32.GetDesktopWindow(); sys.exit(pytest.main())"


def install(folder, environment):
    python, project = folder / "python", tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    if not python.exists():
        create = ["micromamba", "create", "-qy", "-p", python, "--platform", "win-64", "-c", "conda-forge"]
        subprocess.run([*create, "python=3.12"], env=os.environ | {"CONDA_OVERRIDE_WIN": "10"}, check=True)
    # pip reads markers as on this system, so it leaves out ziglang, and has to be told of colorama.
    wanted = [x for x in project["dependencies"] if not Requirement(x).marker] + ["pytest", "colorama"]
    if (stamp := folder / "installed.json").exists() and json.loads(stamp.read_bytes()) == wanted:
        return
    pip = [sys.executable, "-m", "pip", "install", "-qU", "--no-compile", "--target", python / "Lib/site-packages"]
    subprocess.run([*pip, "--platform=win_amd64", "--python-version=3.12", "--only-binary=:all:", *wanted], check=True)
    (python / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # it crashes there, and `platform` does without
    zig = Compiler.of([*ZIG, "-ladvapi32"])
    (python / "bcryptprimitives.dll").write_bytes(zig.link(RANDOM))
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=environment, check=True)
    stamp.write_text(json.dumps(wanted))


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


def serve(requests, drives, compiler):
    def here(word):
        return str(drives / word[:2].lower()) + word[2:].replace("\\", "/") if word[1:3] == ":\\" else word

    while True:
        for request in requests.glob("*.request"):
            done = subprocess.run([*compiler, *map(here, json.loads(request.read_bytes()))], capture_output=True)
            request.write_text(json.dumps([done.returncode, done.stdout.decode(), done.stderr.decode()]))
            request.rename(request.with_suffix(".answer"))
        time.sleep(0.02)


def main(folder, *arguments):
    (folder := Path(folder).absolute()).mkdir(parents=True, exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MEGANEURA"))}
    # Python's own C library is used. Wine's Direct3D lists a card that does not work, so wgpu takes Vulkan.
    environment |= {"WINEDLLOVERRIDES": "ucrtbase=n,b;d3d12=d;winedbg.exe=d", "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}
    environment |= {"WINEPREFIX": str(folder / "prefix"), "XDG_RUNTIME_DIR": str(folder)}
    with FileLock(folder / "lock"):
        install(folder, environment)
    python, compiler = folder / "python/python.exe", shlex.split(os.environ.get("CC", "")) or ZIG
    with tempfile.TemporaryDirectory() as requests:
        drives = folder / "prefix/dosdevices"
        threading.Thread(target=serve, args=[Path(requests), drives, compiler], daemon=True).start()
        paths = (f'"{on_windows(x)}"' for x in (python, Path(__file__).with_name("relay.py"), requests))
        environment |= {"CC": "{} -IS {} {}".format(*paths), "PYTHONPYCACHEPREFIX": on_windows(folder / "bytecode")}
        tests = arguments or ["-m", "", "tests/platforms/test_resume.py"]
        command = ["xvfb-run", "-a", "wine", python, "-c", PYTEST, "-p", "no:cacheprovider", *tests]
        # Python starts there only if its streams are pipes or a terminal.
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=ROOT, env=environment, **streams) as wine:
            for piece in iter(wine.stdout.read1, b""):
                os.write(sys.stdout.fileno(), piece)
        return wine.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
