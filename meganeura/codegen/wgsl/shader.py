"""Kernels as shaders. A pack becomes one dispatch, or several where the device's limits ask for it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ...ir import Target
from .. import blocks_of, ceil_div, render, round_up
from .emit import POOLS, WgslKernel

_MOST_GROUPS = 65535  # along one axis
_MOST_ENTRIES = 16384  # of a table: what WebGPU guarantees for a uniform buffer
_DECLARED = re.compile(r"^(?:fn|alias|const) (\w+)", re.MULTILINE)
_ACCESSORS = r"(?:load|store)(?:_vector)?\d+"


class ShaderLaunch(NamedTuple):
    """A launch, with the memory, offset and length of each slot."""

    number: int
    kernel: WgslKernel
    slots: Sequence[tuple[Any, int, int]]

    @property
    def views(self) -> list[tuple[Any, bool]]:
        """What a pack must bind for each slot: its memory, and whether as vec4."""
        return [(memory, type == "vec4<f32>") for (memory, _, _), type in zip(self.slots, self.kernel.types)]


class Shader(NamedTuple):
    code: str
    grid: tuple[int, int]
    buffers: Sequence[tuple[Any, int, int | None]]  # memory, offset and length; None for all of it
    table: Sequence[int]  # the last binding, if there is one


class _Member(NamedTuple):
    kernel: WgslKernel
    bindings: tuple[int, ...]
    launches: int


def _pools(kernels: Iterable[WgslKernel]) -> dict[str, int]:
    return dict(sorted(pair for kernel in kernels for pair in kernel.shared))


def _shared_bytes(*kernels: WgslKernel) -> int:
    return sum(POOLS[type][1] * length for type, length in _pools(kernels).items())


def split(launches: Sequence[ShaderLaunch], target: Target) -> Iterator[list[ShaderLaunch]]:
    """The launches of a pack, in as few dispatches as come readily."""
    while launches:
        first, *others = launches
        taken, left = [first], []
        views, kernels, entries = set(first.views), {first.kernel}, len(first.slots)
        for launch in others:
            bound = views.union(launch.views)
            fits = len(bound) <= target.max_buffers and entries + len(launch.slots) <= _MOST_ENTRIES
            fits = fits and launch.kernel.threads == first.kernel.threads
            if fits and _shared_bytes(launch.kernel, *kernels) <= target.shared_bytes:
                taken.append(launch)
                views, kernels, entries = bound, kernels | {launch.kernel}, entries + len(launch.slots)
            else:
                left.append(launch)
        yield taken
        launches = left


def shader(launches: Sequence[ShaderLaunch]) -> Shader:
    if len(launches) == 1:
        [(_, kernel, slots)] = launches
        code, grid = _code((_Member(kernel, tuple(range(len(slots))), 1),), kernel.types, packed=False)
        return Shader(code, grid, [(memory, offset, round_up(n, 16)) for memory, offset, n in slots], ())
    # Kernels that work in workgroup memory take longest, so they start first. Any fixed order lets shaders repeat.
    launches = sorted(launches, key=lambda launch: (-_shared_bytes(launch.kernel), launch.kernel.code))
    views = {view: i for i, view in enumerate(dict.fromkeys(view for launch in launches for view in launch.views))}
    alike: dict[tuple[WgslKernel, tuple[int, ...]], list[ShaderLaunch]] = {}
    for launch in launches:
        alike.setdefault((launch.kernel, tuple(views[view] for view in launch.views)), []).append(launch)
    members = tuple(_Member(*key, len(group)) for key, group in alike.items())
    code, grid = _code(members, tuple("vec4<f32>" if wide else "i32" for _, wide in views), packed=True)
    table = [offset // 4 for group in alike.values() for launch in group for _, offset, _ in launch.slots]
    return Shader(code, grid, [(memory, 0, None) for memory, _ in views], table + [0] * (-len(table) % 4))


def _renamed(code: str, suffix: str) -> str:
    """The kernels of a pack share one scope."""
    return re.sub(rf"\b(?:{'|'.join([*_DECLARED.findall(code), _ACCESSORS])})\b", rf"\g<0>{suffix}", code)


@lru_cache(maxsize=1024)
def _code(members: tuple[_Member, ...], bindings: tuple[str, ...], packed: bool) -> tuple[str, tuple[int, int]]:
    parts, groups, entries = [], 0, 0
    for i, (kernel, numbers, launches) in enumerate(members):
        suffix = f"_of{i}" if packed else ""
        slots = [{"binding": n, "type": t, "wide": t == "vec4<f32>"} for n, t in zip(numbers, kernel.types)]
        span = {"first_group": groups, "first_entry": entries, "groups": kernel.groups, "launches": launches}
        parts.append({"code": _renamed(kernel.code, suffix), "suffix": suffix, "slots": slots, **span})
        groups, entries = groups + launches * kernel.groups, entries + launches * len(slots)
    grid = blocks_of(groups, ceil_div(groups, _MOST_GROUPS))
    context = {"members": parts, "bindings": bindings, "table": packed * ceil_div(entries, 4), "grid": grid}
    pools = [(POOLS[type][0], type, length) for type, length in _pools(member.kernel for member in members).items()]
    return render("wgsl/shader.wgsl", context | {"threads": members[0].kernel.threads, "pools": pools}), grid


@cache
def _prelude() -> dict[str, str]:
    functions = re.split(r"^(?=fn )", render("wgsl/prelude.wgsl", {}), flags=re.MULTILINE)[1:]
    return {text[3 : text.index("(")]: text for text in functions}


def with_prelude(code: str) -> str:
    """The code with the prelude's functions that it launches. Parsing all of them would slow every shader's start."""
    parts, unused = [code], dict(_prelude())
    for part in parts:
        parts += [unused.pop(name) for name in re.findall(r"(\w+)\(", part) if name in unused]
    return "\n".join(parts)
