"""Kernels as shaders. A pack becomes one dispatch, or several where the device's limits ask for it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from ...ir import Target
from .. import blocks_of, ceil_div, render, round_up
from .bindings import ShaderLaunch, Slot, bindings
from .emit import POOLS, VECTOR, WgslKernel

FORMS = "plain", "opaque"  # of the prelude
_MOST_GROUPS = 65535  # along one axis
_MOST_ENTRIES = 16384  # of a table: what WebGPU guarantees for a uniform buffer
_DECLARED = re.compile(r"^(?:fn|const) (\w+)", re.MULTILINE)
_ACCESSORS = r"(?:load|store)(?:_vector)?\d+"


class Shader(NamedTuple):
    code: str
    grid: tuple[int, int]
    buffers: Sequence[Slot]  # which never overlap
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
        memories, kernels, entries = first.memories, {first.kernel}, len(first.slots)
        for launch in others:
            bound = memories | launch.memories
            fits = len(bound) <= target.max_buffers and entries + len(launch.slots) <= _MOST_ENTRIES
            fits = fits and launch.kernel.threads == first.kernel.threads
            if fits and _shared_bytes(launch.kernel, *kernels) <= target.shared_bytes:
                taken.append(launch)
                memories, kernels, entries = bound, kernels | {launch.kernel}, entries + len(launch.slots)
            else:
                left.append(launch)
        yield from _bindable(taken, target)
        launches = left


def _bindable(launches: list[ShaderLaunch], target: Target) -> Iterator[list[ShaderLaunch]]:
    """If their vectors and scalars alternate too often in memory, those with vectors go apart, or else half of them."""
    if len(launches) == 1 or len(set(bindings(launches).values())) <= target.max_buffers:
        yield launches
        return
    launches = sorted(launches, key=lambda launch: VECTOR in launch.kernel.types)
    cut = sum(VECTOR not in launch.kernel.types for launch in launches) % len(launches) or len(launches) // 2
    for part in launches[:cut], launches[cut:]:
        yield from _bindable(part, target)


def shader(launches: Sequence[ShaderLaunch]) -> Shader:
    if len(launches) == 1:
        [(_, kernel, slots)] = launches
        code, grid = _code((_Member(kernel, tuple(range(len(slots))), 1),), kernel.types, packed=False)
        return Shader(code, grid, [(memory, offset, round_up(n, 16)) for memory, offset, n in slots], ())
    # Kernels that work in workgroup memory take longest, so they start first. Any fixed order lets shaders repeat.
    launches = sorted(launches, key=lambda launch: (-_shared_bytes(launch.kernel), launch.kernel.code))
    bound = bindings(launches)
    numbers = {x: i for i, x in enumerate(dict.fromkeys(bound[slot] for launch in launches for slot in launch.slots))}
    alike: dict[tuple[WgslKernel, tuple[int, ...]], list[ShaderLaunch]] = {}
    for launch in launches:
        alike.setdefault((launch.kernel, tuple(numbers[bound[slot]] for slot in launch.slots)), []).append(launch)
    members = tuple(_Member(*key, len(group)) for key, group in alike.items())
    code, grid = _code(members, tuple("vec4<i32>" if x.wide else "i32" for x in numbers), packed=True)
    table = [(x[1] - bound[x].offset) // 4 for group in alike.values() for launch in group for x in launch.slots]
    return Shader(code, grid, [x[:3] for x in numbers], table + [0] * (-len(table) % 4))


def slices(launch: ShaderLaunch, count: int) -> list[Shader]:
    """A long launch as several dispatches of one shader. Each one's table has its range of workgroups."""
    kernel, each = launch.kernel, ceil_div(launch.kernel.groups, count)
    member = _Member(kernel._replace(groups=each), tuple(range(len(launch.slots))), 1)
    code, grid = _code((member,), kernel.types, packed=False, sliced=True)
    buffers = shader([launch]).buffers
    return [Shader(code, grid, buffers, (i, min(i + each, kernel.groups), 0, 0)) for i in range(0, kernel.groups, each)]


def _renamed(code: str, suffix: str) -> str:
    """The kernels of a pack share one scope."""
    return re.sub(rf"\b(?:{'|'.join([*_DECLARED.findall(code), _ACCESSORS])})\b", rf"\g<0>{suffix}", code)


@lru_cache(maxsize=1024)
def _code(
    members: tuple[_Member, ...], types: tuple[str, ...], packed: bool, sliced: bool = False
) -> tuple[str, tuple[int, int]]:
    parts, groups, entries = [], 0, 0
    for i, (kernel, numbers, launches) in enumerate(members):
        suffix = f"_of{i}" if packed else ""
        slots = [{"binding": n, "type": t, "wide": t == VECTOR} for n, t in zip(numbers, kernel.types)]
        span = {"first_group": groups, "first_entry": entries, "groups": kernel.groups, "launches": launches}
        parts.append({"code": _renamed(kernel.code, suffix), "suffix": suffix, "slots": slots, **span})
        groups, entries = groups + launches * kernel.groups, entries + launches * len(slots)
    grid = blocks_of(groups, ceil_div(groups, _MOST_GROUPS))
    context = {"members": parts, "bindings": types, "table": packed * ceil_div(entries, 4), "grid": grid}
    pools = [(POOLS[type][0], type, length) for type, length in _pools(member.kernel for member in members).items()]
    context |= {"threads": members[0].kernel.threads, "pools": pools, "sliced": sliced}
    return render("wgsl/shader.wgsl", context), grid


@cache
def _prelude(form: str) -> dict[str, str]:
    functions = re.split(r"^(?=fn )", render("wgsl/prelude.wgsl", {"form": form}), flags=re.MULTILINE)[1:]
    return {text[3 : text.index("(")]: text for text in functions}


def with_prelude(code: str, form: str = FORMS[0]) -> str:
    """The code with the prelude's functions that it launches. Parsing all of them would slow every shader's start."""
    parts, unused = [code], dict(_prelude(form))
    for part in parts:
        parts += [unused.pop(name) for name in re.findall(r"(\w+)\(", part) if name in unused]
    return "\n".join(parts)
