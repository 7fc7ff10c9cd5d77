"""Integer expressions for element indices, kept simplified by what is known of their ranges.

An `Index` is a sum of atoms with coefficients. Dividing it or taking a remainder cancels whatever the ranges allow,
which is how a chain of views collapses to plain strides. Numerators are never negative, so the truncating division
of C and WGSL is floor division.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Atom:
    """A value from 0 to `high`: a named variable, or `of // by`, `of % by`, or `of` clamped to 0 … by − 1."""

    kind: str  # "var", "div", "mod" or "clamp"
    high: int
    name: str = ""
    of: Index | None = field(default=None, compare=False, repr=False)
    by: int = 0
    names: frozenset[str] = field(default=frozenset(), compare=False)  # the variables in it
    digest: bytes = b""  # stands for `of`, whose atoms share their parts: to compare those takes exponential time


class Index:
    __slots__ = ("_hash", "high", "low", "offset", "terms")

    def __init__(self, offset: int = 0, terms: Mapping[Atom, int] | None = None) -> None:
        self.offset = offset
        self.terms = {atom: factor for atom, factor in (terms or {}).items() if factor and atom.high}
        self.low = offset + sum(factor * atom.high for atom, factor in self.terms.items() if factor < 0)
        self.high = offset + sum(factor * atom.high for atom, factor in self.terms.items() if factor > 0)
        self._hash = hash((offset, frozenset(self.terms.items())))

    @staticmethod
    def var(name: str, extent: int) -> Index:
        """A variable that runs from 0 to `extent` − 1."""
        return Index(0, {Atom("var", extent - 1, name, names=frozenset([name])): 1})

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.offset + other, self.terms)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Index(self.offset + other.offset, terms)._rejoined()

    def __mul__(self, factor: int) -> Index:
        return Index(self.offset * factor, {atom: own * factor for atom, own in self.terms.items()})

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __floordiv__(self, by: int) -> Index:
        whole, rest = self._split(by)
        if rest.high < by:
            return whole
        for unit, coarse, _ in rest._factorings(by):
            return whole + coarse // (by // unit)
        if (atom := rest._only_atom()) and atom.kind == "div" and atom.of is not None:
            return whole + atom.of // (atom.by * by)
        return whole + rest._wrapped("div", by, rest.high // by)

    def __mod__(self, by: int) -> Index:
        _, rest = self._split(by)
        if rest.high < by:
            return rest
        for unit, coarse, fine in rest._factorings(by):
            return coarse % (by // unit) * unit + fine
        if (atom := rest._only_atom()) and atom.kind == "mod" and atom.of is not None and atom.by % by == 0:
            return atom.of % by
        return rest._wrapped("mod", by, by - 1)

    def within(self, extent: int) -> tuple[Index, list[Index]]:
        """An index that is always in 0 … extent − 1, and tests. Where every test is ≥ 0 it equals this one."""
        if self.low >= 0 and self.high < extent:
            return self, []
        if self.high < 0 or self.low >= extent:
            return Index(0), [Index(-1)]
        # Testing only the coarse part leaves the fine part, often a vector's lanes, contiguous.
        for unit, coarse, fine in self._factorings(extent):
            safe, tests = coarse.within(extent // unit)
            return safe * unit + fine, tests
        tests = [test for test in (self, Index(extent - 1) - self) if test.low < 0]
        return self._wrapped("clamp", extent, extent - 1), tests

    def stride_in(self, name: str) -> int | None:
        """How much this grows when the variable grows by one; None if that varies."""
        stride = 0
        for atom, factor in self.terms.items():
            if name in atom.names:
                if atom.kind != "var":
                    return None
                stride = factor
        return stride

    def _wrapped(self, kind: str, by: int, high: int) -> Index:
        names = frozenset().union(*(atom.names for atom in self.terms))
        terms = sorted((x.kind, x.high, x.name, x.by, x.digest, factor) for x, factor in self.terms.items())
        digest = hashlib.blake2b(repr((self.offset, terms)).encode(), digest_size=16).digest()
        return Index(0, {Atom(kind, high, of=self, by=by, names=names, digest=digest): 1})

    def _only_atom(self) -> Atom | None:
        return next(iter(self.terms)) if self.offset == 0 and list(self.terms.values()) == [1] else None

    def _split(self, unit: int) -> tuple[Index, Index]:
        """`whole` and `rest` with self = whole · unit + rest, where the least value of `rest` is in 0 … unit − 1."""
        whole = {atom: factor // unit for atom, factor in self.terms.items() if factor % unit == 0}
        rest = Index(self.offset, {atom: factor for atom, factor in self.terms.items() if factor % unit})
        shift = rest.low // unit
        return Index(shift, whole), rest + -shift * unit

    def _factorings(self, multiple: int) -> Iterator[tuple[int, Index, Index]]:
        """Ways to write this as coarse · unit + fine with 0 ≤ fine < unit and `unit` dividing `multiple`."""
        for unit in sorted({math.gcd(factor, multiple) for factor in self.terms.values()} - {1}, reverse=True):
            coarse, fine = self._split(unit)
            if fine.high < unit:
                yield unit, coarse, fine

    def _rejoined(self) -> Index:
        """Undoes a split: (x // n) · n + x % n is x."""
        for atom, factor in self.terms.items():
            if atom.kind == "mod" and atom.of is not None and len(self.terms) > 1:
                quotient = (atom.of // atom.by)._only_atom()
                if quotient and self.terms.get(quotient) == factor * atom.by:
                    others = {other: own for other, own in self.terms.items() if other not in (atom, quotient)}
                    return Index(self.offset, others) + atom.of * factor
        return self


def unravel(index: Index, shape: Sequence[int]) -> list[Index]:
    """The coordinates of a row-major index."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)] if shape else []


def ravel(coordinates: Sequence[Index | int], shape: Sequence[int]) -> Index:
    index = Index(0)
    for coordinate, size in zip(coordinates, shape):
        index = index * size + coordinate
    return index
