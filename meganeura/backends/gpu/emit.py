"""A kernel as WGSL: its tiles and its workgroups. Everything fits WebGPU's default limits."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from ...ir.index import Index
from ...ir.kernel import Kernel
from ...ir.sweep import BLOCK
from ..codegen import Context, ceil_div, describe, render
from .writer import WgslWriter

_THREADS = 256  # only kernels with workgroups of one size can share a dispatch
# What it takes to fill a large GPU. On a small one the same choices cost a few percent.
_BUSY_GROUPS = 132
_BUSY_THREADS = 2**17


class WgslKernel(NamedTuple):
    code: str  # without its bindings and the prelude
    types: tuple[str, ...]  # of each slot's elements
    groups: int
    threads: int
    shared_bytes: int
    longest_loop: int  # iterations of one thread, where only the shapes bound them


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    row_squares: int  # of 4 × 4, for each thread
    column_squares: int
    cost: float  # for each element, next to the largest tile's

    @property
    def teams(self) -> int:
        """Sets of threads that each cover the tile, for their share of k."""
        return _THREADS * 16 * self.row_squares * self.column_squares // (self.rows * self.columns)

    @property
    def floats(self) -> int:
        """Of workgroup memory: for the operands, and later for the teams' sums."""
        return max(self.depth * (self.rows + self.columns + 8), 16 * _THREADS * (self.teams > 1))


# Costs are from 4096³ products on an H100.
_TILES = [
    Tile(128, 128, 16, 2, 2, 1.0),
    Tile(128, 64, 16, 2, 1, 1.04),
    Tile(64, 64, 16, 1, 1, 1.15),
    Tile(64, 32, 32, 1, 1, 1.3),
    Tile(32, 32, 32, 1, 1, 1.5),
    Tile(16, 16, 64, 1, 1, 2.5),
]


def _power_of_two(n: int) -> int:
    """The largest that is at most `n`, and at least 1."""
    return 1 << max(n, 1).bit_length() - 1


def _map(writer: WgslWriter, c: Context, shared_bytes: int) -> Context:
    return {"groups": ceil_div(writer.kernel.size, _THREADS)}


def _rows(writer: WgslWriter, c: Context, shared_bytes: int) -> Context:
    terms = 8 if c["rows"] * c["length"] >= 8 * _BUSY_THREADS else 2  # for each thread
    team = min(_THREADS, _power_of_two(max(c["length"] // terms, min(c["length"], 8))))
    threads = _THREADS
    while threads > 1 and 4 * threads * len(c["known"]) > shared_bytes:
        threads //= 2
    team = min(team, threads)
    return {"groups": ceil_div(c["rows"], threads // team), "threads": threads, "team": team}


def _columns(writer: WgslWriter, c: Context, shared_bytes: int) -> Context:
    results = c["outer"] * c["inner"]
    team = _power_of_two(min(32, c["length"] // 4, _BUSY_THREADS // results))
    return {"groups": ceil_div(results, _THREADS // team), "team": team}


def _side(writer: WgslWriter, c: Context, name: str, tile: Tile) -> Context:
    """How an operand is fetched: in fours, along lines that run the way it is contiguous."""
    p, left = c["p"], name == "left"
    extent, span, squares = (p.m, tile.rows, tile.row_squares) if left else (p.n, tile.columns, tile.column_squares)
    b = Index.var("b", p.batch)

    def direction(along_k: bool) -> Context:
        lines, length = (extent, p.k) if along_k else (p.k, extent)

        def index(b: Index, line: Index, at: Index) -> Index:
            return c[f"{name}_index"](b, *((line, at) if along_k == left else (at, line)))

        line, four = Index.var("line", lines), Index.var("quad", ceil_div(length, 4)) * 4 + Index.var("lane", 4)
        wide = writer.four_in_memory(c[name], index(b, line, four)) if length % 4 == 0 else None
        found = writer.pieces(c[name], index(b, line, Index.var("at", length)))
        contiguous = bool(found and all(address.index.stride_in("at") == 1 for _, address in found))
        return {
            "rank": (bool(wide), contiguous, along_k == (left != (p.flip_a if left else p.flip_b))),
            "along_k": along_k,
            "lines": lines,
            "length": length,
            "index": index,
            "wide": wide,
            "pitch": span + 4 * along_k,  # the padding spreads a transposing write over the banks
        }

    return {
        **max(direction(True), direction(False), key=lambda way: way["rank"]),
        "name": name,
        "value": c[name],
        "ragged": bool(extent % span or p.k % tile.depth),
        "tiles": ceil_div(extent, span),
        "span": span,
        "turns": span * tile.depth // (4 * _THREADS),
        "squares": squares,
        "spacing": span // squares,
    }


def _matmul(writer: WgslWriter, c: Context, shared_bytes: int) -> Context:
    p = c["p"]

    def groups(tile: Tile) -> int:
        return p.batch * ceil_div(p.m, tile.rows) * ceil_div(p.n, tile.columns)

    def time(tile: Tile) -> float:
        return (
            ceil_div(groups(tile), _BUSY_GROUPS)
            * tile.rows
            * tile.columns
            * ceil_div(p.k, tile.depth)
            * tile.depth
            * tile.cost
        )

    tile = min((t for t in _TILES if 4 * t.floats <= shared_bytes), key=time)
    if p.n % 4 == 0:
        writer.wide.update(slot for _, slot in writer.kernel.stores if writer.kernel.slots[slot] == "float32")
    sides = [_side(writer, c, name, tile) for name in ("left", "right")]
    return {"groups": groups(tile), "tile": tile, "sides": sides, "wide": writer.wide}


def _scatter(writer: WgslWriter, c: Context, shared_bytes: int) -> Context:
    t = c["t"]
    block_rows = min(t.rows, 4096, ceil_div(writer.kernel.size, _BUSY_THREADS))
    blocks = ceil_div(t.rows, block_rows)
    return {"groups": ceil_div(t.batch * blocks * t.width, _THREADS), "blocks": blocks, "block_rows": block_rows}


def _attention(writer: WgslWriter, c: Context, shared_bytes: int) -> Context:
    f = c["f"]
    heads, width = f.batch * c["own_heads"], max(f.width, f.value_width)
    roomy = shared_bytes >= 32768 and heads * (c["own"] // 64) >= _BUSY_GROUPS and 32 < width <= 128
    side, step = (64, 16) if roomy else (32, 32)
    blocks, seen = ceil_div(c["own"], side), min(c["other"], side + c["behind"] + c["ahead"])

    def rows_that_fit(columns: int) -> int:
        return _power_of_two(side * step // columns)

    # The turns of a thread's loops for each block that it sees: two products over the width, and two over the block.
    rows = rows_that_fit(ceil_div(width, side) * side)
    turns = 2 * ceil_div(width, step) * (step + 2) + 2 * side // rows * (rows + 8)
    return {
        "groups": heads * blocks,
        "blocks": blocks,
        "R": side // 16,
        "step": step,
        "rows_that_fit": rows_that_fit,
        "longest_loop": c["members"] * ceil_div(seen, side) * turns,
    }


def _scan(writer: WgslWriter, c: Context, shared_bytes: int) -> Context:
    f = c["f"]
    if f.part.endswith("carry"):
        return {"groups": ceil_div(f.batch * f.width * f.channels, BLOCK), "threads": BLOCK, "ahead": min(8, f.chunks)}
    return {"groups": f.batch * f.chunks * f.blocks, "threads": BLOCK}


_TILING: dict[str, Callable[[WgslWriter, Context, int], Context]] = {
    "map": _map,
    "rows": _rows,
    "columns": _columns,
    "matmul": _matmul,
    "scatter": _scatter,
    "attention": _attention,
    "scan": _scan,
}


def _shared_bytes(code: str) -> int:
    """What the code declares. Attention's `Own` is a vector."""
    lanes = int(own[1]) if (own := re.search(r"alias Own = vec(\d)", code)) else 1
    arrays = re.findall(r"^var<workgroup> \w+: array<(\w+), (\d+)>", code, re.MULTILINE)
    return sum(ceil_div(int(length) * (lanes if type == "Own" else 1), 4) * 16 for type, length in arrays)


@lru_cache(maxsize=1024)
def emit(kernel: Kernel, shared_bytes: int) -> WgslKernel:
    writer = WgslWriter(kernel)
    context: Context = describe(writer) | {"threads": _THREADS, "assign_four": writer.assign_four}
    context |= _TILING[kernel.archetype](writer, context, shared_bytes)
    code = render(f"wgsl/{kernel.archetype}.wgsl", context)
    types = tuple(
        "vec4<f32>" if slot in writer.wide else "f32" if dtype == "float32" else "i32"
        for slot, dtype in enumerate(kernel.slots)
    )
    sizes = context["groups"], context["threads"], _shared_bytes(code), context.get("longest_loop", 0)
    return WgslKernel(code, types, *sizes)
