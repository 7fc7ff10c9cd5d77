"""List the GPU adapters and the C compiler that were found, and what "auto" picks."""

from __future__ import annotations

import argparse
import importlib.util
import shlex

from ..errors import Error
from ..process import usable_cores
from ..resources import cache_dir
from ..runtime import find_compiler

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software, never picked by auto"}
_EXTRAS = {
    "hub": ("pretrained models", "huggingface_hub", "tokenizers", "ml_dtypes"),
    "onnx": ("load_onnx", "onnx"),
    "plot": ("meganeura report", "matplotlib"),
    "mpi": ("distributed=True", "mpi4py"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _cpu() -> tuple[str, str]:
    """What there is, and what runs."""
    remedy = 'Install gcc or clang, name a compiler in $CC, or run `pip install "meganeura[zig]"`'
    try:
        compiler = find_compiler()
    except Error as error:
        return f"{' '.join(str(error).split())}. {remedy}", "cpu, which will fail"
    if compiler is None:
        return f"no C compiler was found. {remedy}", "cpu on NumPy, which is many times slower"
    command = shlex.join(compiler.command).partition(" -O")[0]
    return f"{len(usable_cores())} cores, {compiler.vector_width} floats a vector, compiled by {command}", "cpu"


def run(arguments: argparse.Namespace) -> None:
    from ..runtime import wgpu as gpu  # importing wgpu loads the graphics drivers

    infos = [adapter.info for adapter in gpu.adapters()]
    rows = [
        ("gpu", f"{x['device']} ({x['backend_type']}, {_KINDS.get(x['adapter_type'], 'unknown kind')})") for x in infos
    ]
    if not gpu.has_hardware():
        rows.append(
            ("gpu", "no hardware adapter was found. If there is a GPU, install its Vulkan, Metal or Direct3D 12 driver")
        )
    found, runs = _cpu()
    rows += [
        ("cpu", found),
        ("auto", f"gpu ({infos[0]['device']})" if gpu.has_hardware() else runs),
        ("cache", str(cache_dir())),
    ]
    for extra, (use, *modules) in _EXTRAS.items():
        installed = all(map(importlib.util.find_spec, modules))
        rows.append((extra, "installed" if installed else f'for {use}, run `pip install "meganeura[{extra}]"`'))
    print("\n".join(f"{name:<7}{text}" for name, text in rows))
