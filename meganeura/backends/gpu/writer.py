"""Expressions in WGSL, where every value is a scalar."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import DType
from ...ir.index import Atom, Index
from ...ir.kernel import Kernel
from ..codegen import Address, Writer
from ..codegen.expressions import SUFFIX, Piece


class WgslWriter(Writer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.wide: set[int] = set()  # the slots that are bound as arrays of vec4

    def four_in_memory(self, value: int, index: Index) -> list[Piece] | None:
        """The vec4 that holds the value's elements for `lane` 0 to 3, if one does."""
        if not (pieces := self.pieces(value, index)):
            return None
        for tests, (_, at) in pieces:
            if at % 4 != Index.var("lane", 4) or any(x.stride_in("lane") != 0 for x in (at // 4, *tests)):
                return None
        self.wide.update(slot for _, (slot, _) in pieces)
        return [Piece(tests, Address(slot, at // 4)) for tests, (slot, at) in pieces]

    def assign_four(self, target: str, pieces: Sequence[Piece]) -> str:
        self.begin()
        branches = []
        for tests, (slot, at) in pieces:
            inside = " & ".join(f"({self.index(test)} >= 0)" for test in tests)
            branches.append(f"{f'if ({inside}) ' * bool(tests)}{{ {target} = load_four{slot}({self.index(at)}); }}")
        return self.end([" else ".join(branches)])

    def type_of(self, dtype: DType) -> str:
        return SUFFIX[dtype]

    def declaration(self, type_name: str, name: str, expression: str) -> str:
        return f"let {name}: {type_name} = {expression};"

    def truth(self, value: bool) -> str:
        return str(value).lower()

    def atom(self, atom: Atom, lanes: bool) -> str:
        if atom.of is None:
            return atom.name
        expression = self.arithmetic(atom, self.index(atom.of))
        # Unsigned division by a constant takes fewer instructions.
        return self.define("i32", expression if atom.kind == "clamp" else f"i32(u32{expression})")

    def index_value(self, index: Index) -> str:
        return f"splat_int({self.index(index)})"

    def load(self, slot: int, index: Index, row: tuple[str, Index, int] | None = None) -> str:
        return f"load{slot}({self.index(index)}{f' + {row[0]} * {row[2]}' if row else ''})"

    def save(self, slot: int, index: Index, value: str) -> str:
        return f"store{slot}({self.index(index)}, {value});"
