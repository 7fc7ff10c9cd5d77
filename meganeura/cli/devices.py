"""List the NVIDIA cards, the GPU adapters and the C compiler that were found, and what "auto" picks."""

from __future__ import annotations

import argparse
import importlib.util
import shlex

from ..errors import Error
from ..process import usable_cores
from ..resources import cache_dir
from ..runtime import cuda, find_compiler

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software, never picked by auto"}
_EXTRAS = {
    "cuda": ("NVIDIA cards", "triton", "cuda"),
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


def _cards() -> tuple[list[tuple[str, str]], str | None]:
    """Their rows, and the one that runs."""
    try:
        cards = cuda.cards()
    except Error as error:
        return [("card", str(error) if cuda.has_card() else "no NVIDIA card was found")], None
    usable = [x for x in cards if x.capability >= cuda.LEAST_CAPABILITY]
    about = {x: f"{x.nbytes / 2**30:.0f} GiB, compute capability {x.capability / 10}" for x in cards}
    rows = [(f"cuda:{x.number}", f"{x.name} ({about[x]}{', too old' * (x not in usable)})") for x in cards]
    return rows, f"cuda ({usable[0].name})" if usable else None


def run(arguments: argparse.Namespace) -> None:
    from ..runtime import wgpu as gpu  # importing wgpu loads the graphics drivers

    (rows, card), infos = _cards(), [adapter.info for adapter in gpu.adapters()]
    for number, x in enumerate(infos):
        kind = _KINDS.get(x["adapter_type"], "unknown kind")
        rows.append((f"gpu:{number}", f"{x['device']} ({x['backend_type']}, {kind})"))
    if not gpu.has_hardware():
        rows.append(
            ("gpu", "no hardware adapter was found. If there is a GPU, install its Vulkan, Metal or Direct3D 12 driver")
        )
    found, runs = _cpu()
    rows += [
        ("cpu", found),
        ("auto", card or (f"gpu ({infos[0]['device']})" if gpu.has_hardware() else runs)),
        ("cache", str(cache_dir())),
    ]
    for extra, (use, *modules) in _EXTRAS.items():
        installed = all(map(importlib.util.find_spec, modules))
        rows.append((extra, "installed" if installed else f'for {use}, run `pip install "meganeura[{extra}]"`'))
    print("\n".join(f"{name:<7}{text}" for name, text in rows))
