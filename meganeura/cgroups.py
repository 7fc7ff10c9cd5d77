"""The limits that Linux's control groups, and so containers, set on this process. Other systems have none.

Groups nest, and the limit of each one above the process holds too. Version 1 has a tree for each controller, version 2
has one for all, and a machine may mount both.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")
_LIMITS = {"memory.max": "", "memory.limit_in_bytes": "total_"}  # each version's file, and its prefix in memory.stat
_TAKEN = "active_anon", "inactive_anon", "unevictable"  # the rest is caches, which give way


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


@cache
def _groups(proc: Path, controller: str) -> list[Path]:
    """The folders of the process's group, and of those above it as far as they are mounted."""
    own = {}  # by the type of file system
    for names, group in re.findall(r"^\d+:([^:]*):(.*)$", _text(proc / "cgroup"), re.MULTILINE):
        if not names or controller in names.split(","):
            own["cgroup" if names else "cgroup2"] = PurePosixPath(group)
    folders = []
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, mount, kind, options in re.findall(pattern, _text(proc / "mountinfo"), re.MULTILINE):
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            with suppress(ValueError):  # it shows another part of the tree
                below = own[kind].relative_to(_unescaped(root))
                folders += [Path(_unescaped(mount), x) for x in (below, *below.parents) if ".." not in below.parts]
    return folders


def cores() -> float:
    """The processor time that they grant, in seconds a second."""
    shares = []
    for group in _groups(PROC, "cpu"):
        text = _text(group / "cpu.max") or _text(group / "cpu.cfs_quota_us") + _text(group / "cpu.cfs_period_us")
        if match := re.match(r"(\d+)\s([1-9]\d*)", text):  # no limit is "max" or -1
            shares.append(int(match[1]) / int(match[2]))
    return min(shares, default=math.inf)


def memory() -> Iterator[tuple[int, int]]:
    """Each limit in bytes, and how much of it is taken."""
    for group in _groups(PROC, "memory"):
        for name, prefix in _LIMITS.items():
            limit = _text(group / name).strip()
            if limit.isdecimal() and int(limit) < 2**62:  # no limit is "max", or nearly 2**63
                stat = dict(re.findall(r"(\w+) (\d+)", _text(group / "memory.stat")))
                yield int(limit), sum(int(stat.get(prefix + x, 0)) for x in _TAKEN)
