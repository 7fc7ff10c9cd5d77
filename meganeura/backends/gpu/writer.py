"""Expressions in WGSL, where every value is a scalar."""

from __future__ import annotations

from ...ir import DType
from ...ir.index import Atom, Index
from ...ir.kernel import Kernel
from ..codegen import Address, Writer
from ..codegen.expressions import SUFFIX


class WgslWriter(Writer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.wide: set[int] = set()  # the slots that are bound as arrays of vec4

    def four_in_memory(self, value: int, index: Index) -> Address | None:
        """The vec4 that holds the value's elements for `lane` 0 to 3, if one does."""
        found = self.address(value, index)
        if not found or found.index % 4 != Index.var("lane", 4) or (found.index // 4).stride_in("lane") != 0:
            return None
        self.wide.add(found.slot)
        return Address(found.slot, found.index // 4)

    def assign_four(self, target: str, address: Address) -> str:
        self.begin()
        return self.end([f"{target} = b{address.slot}[{self.index(address.index)}];"])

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
        return f"b{slot}[{self.index(index)}] = {value};"
