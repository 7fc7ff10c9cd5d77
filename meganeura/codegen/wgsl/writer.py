"""Expressions in WGSL, where every value is a scalar. A block may take four neighbouring elements at once."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import DType
from ...ir.index import Atom, Index
from ...ir.kernel import Kernel
from .. import Address, Writer
from ..expressions import Known, Piece


class WgslWriter(Writer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.wide: set[int] = set()  # the slots that are bound as arrays of vec4
        self.scalar_stores: set[int] = set()
        self._lane: int | None = None

    def vec4_in_memory(self, value: int, first: Index, step: int) -> list[Piece] | None:
        """The vec4 that holds the value's elements from `first` on, `step` apart, if one does."""
        lane = Index.var("lane", 4)
        if not self.kernel.values[value].dtype.is_float or not (pieces := self.pieces(value, first + lane * step)):
            return None
        for tests, (slot, at) in pieces:
            if self.kernel.slots[slot].is_narrow:
                return None
            if at % 4 != lane or any(x.stride_in("lane") != 0 for x in (at // 4, *tests)):
                return None
        return [Piece(tests, Address(slot, at // 4)) for tests, (slot, at) in pieces]

    def _vec4(self, values: Sequence[int], first: Index, known: Known, step: int = 1) -> list[tuple[str, ...]]:
        """Each value's four elements. A known value's name has # where the lane goes."""
        lanes = []
        for self._lane in range(4):
            own = {value: name.replace("#", str(self._lane)) for value, name in known.items()}
            lanes.append(self._evaluate(values, first + self._lane * step, own))
        self._lane = None
        return list(zip(*lanes))

    def assign_vec4(self, target: str, value: int, first: Index, step: int = 1) -> str:
        """A block that sets a vec4. It reads every part of a concat, for a branch would hold up the prefetch."""
        self.begin()
        if not (pieces := self.vec4_in_memory(value, first, step)):
            return self.end([f"{target} = vec4({', '.join(self._vec4([value], first, {}, step)[0])});"])
        vector = ""
        for tests, (slot, at) in reversed(pieces):
            self.wide.add(slot)
            load, inside = f"load_vector{slot}({self.index(at)})", " & ".join(f"({self.index(x)} >= 0)" for x in tests)
            vector = f"select({vector}, {load}, {inside})" if tests else load
        return self.end([f"{target} = {vector};"])

    def assign_all_vec4(self, pairs: Sequence[tuple[str, int]], first: Index, known: Known | None = None) -> str:
        self.begin()
        results = self._vec4([value for _, value in pairs], first, known or {})
        return self.end([f"{target} = vec4({', '.join(vector)});" for (target, _), vector in zip(pairs, results)])

    def store_vec4(self, first: Index, known: Known | None = None, size: int | None = None) -> str:
        """Like `store`, from an index that is a multiple of four."""
        self.begin()
        results, statements = self._vec4([value for value, _ in self.stores(size)], first, known or {}), []
        for (_, slot), vector in zip(self.stores(size), results):
            if self.kernel.slots[slot].is_float:
                self.wide.add(slot)
                statements.append(f"store_vector{slot}({self.index(first // 4)}, vec4({', '.join(vector)}));")
            else:
                statements += [self.write(slot, first + lane, result) for lane, result in enumerate(vector)]
        return self.end(statements)

    def type_of(self, dtype: DType) -> str:
        return dtype.computed.suffix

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
        if self.kernel.slots[slot].is_narrow:  # two to a word
            if not row:
                word, half = self.index(index // 2), self.index(index % 2)
            else:
                at = self.define("i32", f"{self.index(index)} + {row[0]} * {row[2]}")
                word, half = f"{at} >> 1u", f"{at} & 1"
            return f"(({self.define('i32', f'load{slot}({word})')} >> u32(16 * ({half}))) & 0xffff)"
        in_step = self._lane is not None and index.terms and index % 4 == Index(self._lane)
        if in_step and self.kernel.slots[slot].is_float and (not row or row[2] % 4 == 0):
            self.wide.add(slot)
            at = self.index(index // 4) + (f" + {row[0]} * {row[2] // 4}" if row else "")
            return f"{self.define('vec4<f32>', f'load_vector{slot}({at})')}[{self._lane}]"
        return f"load{slot}({self.index(index)}{f' + {row[0]} * {row[2]}' if row else ''})"

    def save(self, slot: int, index: Index, value: str) -> str:
        self.scalar_stores.add(slot)
        return f"store{slot}({self.index(index)}, {value});"
