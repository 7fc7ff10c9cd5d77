"""The working memory that programs share, because they run one at a time."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ..ir import Variable
from .device import Device, Memory
from .image import Image, Side

Use = Literal["ports", "arena", "scratch"]


class Room(NamedTuple):
    """One allocation. Every program that names it gets the same one."""

    store: Hashable
    use: Use
    number: int


def rooms_of(side: Side, device: Device[Any]) -> dict[Room, int]:
    """The bytes of each chunk, and then of the scratch if there is any."""
    rooms = {Room(device.store, "ports", i): size for i, size in enumerate(side.chunks[: side.ports])}
    rooms |= {Room(device.store, "arena", i): size for i, size in enumerate(side.chunks[side.ports :])}
    scratch = device.scratch_bytes(side.codes)
    return rooms | {Room(device.store, "scratch", 0): scratch} if scratch else rooms


class Footprint(NamedTuple):
    """The memory that one program takes, or several."""

    rooms: Mapping[Room, int]
    variables: frozenset[tuple[Hashable, Variable]]  # with the store that holds each

    @staticmethod
    def of(image: Image, devices: Sequence[Device[Any]]) -> Footprint:
        sides = list(zip(image.sides, devices))
        rooms = {room: size for side, device in sides for room, size in rooms_of(side, device).items()}
        return Footprint(rooms, frozenset((device.store, x) for side, device in sides for x in side.variables))

    @staticmethod
    def shared(footprints: Iterable[Footprint]) -> Footprint:
        rooms, variables = dict[Room, int](), set[tuple[Hashable, Variable]]()
        for footprint in footprints:
            rooms |= {room: size for room, size in footprint.rooms.items() if size > rooms.get(room, 0)}
            variables |= footprint.variables
        return Footprint(rooms, frozenset(variables))

    def nbytes(self, store: Hashable = None) -> int:
        """In one store, or in all."""
        working = sum(size for room, size in self.rooms.items() if store in (None, room.store))
        return working + sum(variable.nbytes for home, variable in self.variables if store in (None, home))

    @property
    def arena_bytes(self) -> int:
        return sum(size for room, size in self.rooms.items() if room.use == "arena")


class Tenant(Protocol):
    footprint: Footprint

    def unbind(self) -> None:
        """Lets go of the rooms."""


class Workspace:
    """A room grows when a larger program runs, and goes when no living one needs so much. Callers hold the turn."""

    def __init__(self) -> None:
        self.memories: dict[Room, Memory] = {}
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self._most: Mapping[Room, int] = {}
        self._counted = 0  # the tenants that this was worked out for
        self._holders: dict[Use, weakref.ref[Tenant]] = {}  # whose tensors the rooms of each use hold
        self._latest: weakref.ref[Tenant] | None = None  # to enter, unless a room has gone since

    def footprint(self, *more: Footprint) -> Footprint:
        return Footprint.shared([*(tenant.footprint for tenant in self._tenants), *more])

    def admit(self, tenant: Tenant) -> None:
        """Again if its footprint changes."""
        if self.holds(tenant, "arena"):  # its tensors have moved
            del self._holders["arena"]
        self._tenants.add(tenant)
        self._count()

    def holds(self, tenant: Tenant, use: Use) -> bool:
        return use in self._holders and self._holders[use]() is tenant

    def is_as_left_by(self, tenant: Tenant) -> bool:
        return self._latest is not None and self._latest() is tenant and self._counted == len(self._tenants)

    def trim(self, ports: bool) -> None:
        """Frees the rooms that are too large."""
        if self._counted != len(self._tenants):
            self._count()
        for room in [room for room, memory in self.memories.items() if memory.nbytes > self._most.get(room, 0)]:
            if ports or room.use != "ports":
                self._free(room)

    def enter(self, tenant: Tenant, devices: Sequence[Device[Any]]) -> None:
        """Makes all its rooms large enough, and its own."""
        rooms, holder = tenant.footprint.rooms, weakref.ref(tenant)
        self._latest = None
        for room in [room for room, memory in self.memories.items() if memory.nbytes < rooms.get(room, 0)]:
            self._free(room)
        for room, size in rooms.items():
            if room not in self.memories:
                self.memories[room] = next(x for x in devices if x.store == room.store).allocate(size)
            self._holders[room.use] = holder
        self._latest = holder

    def _count(self) -> None:
        self._most, self._counted = self.footprint().rooms, len(self._tenants)

    def _free(self, room: Room) -> None:
        self._latest = None
        self._holders.pop(room.use, None)
        for tenant in self._tenants:
            tenant.unbind()
        del self.memories[room]
