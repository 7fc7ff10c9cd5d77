"""What this machine has: NVIDIA cards, GPU adapters, a C compiler and extras; and what "auto" picks."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from ...errors import Error
from ...process import usable_threads
from ...resources import cache_dir, extras, install_command, is_met, requirements
from ...runtime import cuda, find_compiler, open_device
from ...runtime.cpu import why_no_compiler

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software, never picked by auto"}


class Found(NamedTuple):
    name: str
    text: str
    usable: bool = True  # or else the text says what is lacking


def cards() -> Iterator[Found]:
    try:
        found = cuda.cards()
    except Error as error:
        yield Found("card", str(error) if cuda.has_card() else "no NVIDIA card was found", False)
        return
    for x in found:
        usable = x.capability >= cuda.LEAST_CAPABILITY
        about = f"{x.nbytes / 2**30:.0f} GiB, compute capability {x.capability / 10}{', too old' * (not usable)}"
        yield Found(f"cuda:{x.number}", f"{x.name} ({about})", usable)


def adapters() -> Iterator[Found]:
    from ...runtime import wgpu as gpu  # importing wgpu loads the graphics drivers

    for number, x in enumerate(adapter.info for adapter in gpu.adapters()):
        kind = _KINDS.get(x["adapter_type"], "unknown kind")
        yield Found(f"gpu:{number}", f"{x['device']} ({x['backend_type']}, {kind})")
    if not gpu.has_hardware():
        advice = "If there is a GPU, install its Vulkan, Metal or Direct3D 12 driver"
        yield Found("gpu", f"no hardware adapter was found. {advice}", False)


def cpu() -> str:
    remedy = f"Install gcc or clang, name a compiler in $CC, or run `{install_command('zig')}`"
    try:
        compiler = find_compiler()
    except Error as error:
        return f"{' '.join(str(error).split())}. {remedy}"
    if compiler is None:
        return f"no C compiler works ({why_no_compiler()}). {remedy}"
    command = shlex.join(compiler.command).partition(" -O")[0]
    return f"{usable_threads()} threads, {compiler.vector_width} floats a vector, compiled by {command}"


def _auto() -> str:
    try:
        return open_device("auto").name
    except Error as error:
        return f"fails: {' '.join(str(error).split())}"


def _extra(name: str, use: str) -> str:
    if not (needed := requirements(name)):
        return "not for this system"
    return "installed" if all(map(is_met, needed)) else f"for {use}, run `{install_command(name)}`"


def show() -> None:
    rows = [found[:2] for found in (*cards(), *adapters())]
    rows += [("cpu", cpu()), ("auto", _auto()), ("cache", str(cache_dir()))]
    print("\n".join(f"{name:<7}{text}" for name, text in rows))
    print("\nextras", *(f"{name:<12}{_extra(name, use)}" for name, use in extras().items()), sep="\n  ")
