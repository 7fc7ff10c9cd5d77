"""wgpu runs a shader on a Mac or on Direct3D 12 only if naga translates it. Needs `npm install -g naga-wasm@30`."""

import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from meganeura.codegen.wgsl.tiling import TILINGS
from tests.codegen.shaders import every_shader


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.slow
def test_every_kind_of_shader_translates_to_metal_and_hlsl(tmp_path):
    npm = shutil.which("npm")
    if not npm or not (naga := Path(output_of(npm, "root", "-g"), "naga-wasm", "dist", "node.js")).exists():
        pytest.skip("needs the npm package naga-wasm")
    shaders = every_shader()
    for name, code in shaders.items():
        (tmp_path / f"{name}.wgsl").write_text(code, encoding="utf-8")
    assert output_of("node", Path(__file__).with_name("translate.mjs"), naga.as_uri(), tmp_path) == ""
    assert len([*tmp_path.glob("*.msl")]) == len([*tmp_path.glob("*.hlsl")]) == len(shaders)
    for path in tmp_path.glob("*.hlsl"):  # naga itself does not notice
        functions = Counter(re.findall(r"^\w+ (\w+\(.*\))", path.read_text(encoding="utf-8"), re.MULTILINE))
        assert max(functions.values()) == 1, f"{path.name} defines {functions.most_common(1)[0][0]} twice"
    assert all(any(f"-{archetype}" in name for name in shaders) for archetype in TILINGS)
