"""The working memory that programs share, because they run one at a time."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, get_args

from ..ir import Variable
from ..schedule import Plan
from .device import CodeLaunch, Device, Memory
from .executable import Executable

Pool = Literal["io", "arena", "scratch"]


class ChunkId(NamedTuple):
    """One allocation. Every program that names it gets the same one."""

    space: Hashable
    pool: Pool
    number: int


def chunks_of(plan: Plan[CodeLaunch], device: Device[Any]) -> dict[ChunkId, int]:
    """The bytes of each of the plan's chunks, and then of the scratch if there is any."""
    scratch = device.scratch_bytes(launch.code for launch in plan.launches)
    sizes = plan.chunks[: plan.io_chunks], plan.chunks[plan.io_chunks :], [scratch] if scratch else []
    return {ChunkId(device.space, pool, i): n for pool, own in zip(get_args(Pool), sizes) for i, n in enumerate(own)}


class Footprint(NamedTuple):
    """The memory that one program takes, or several."""

    chunks: Mapping[ChunkId, int]
    variables: frozenset[tuple[Hashable, Variable]]  # with the space that holds each

    @staticmethod
    def of(executable: Executable) -> Footprint:
        pairs = list(zip(executable.plans, executable.devices))
        chunks = {chunk: size for pair in pairs for chunk, size in chunks_of(*pair).items()}
        return Footprint(chunks, frozenset((device.space, x) for plan, device in pairs for x in plan.variables))

    @staticmethod
    def shared(footprints: Iterable[Footprint]) -> Footprint:
        chunks, variables = dict[ChunkId, int](), set[tuple[Hashable, Variable]]()
        for footprint in footprints:
            chunks |= {chunk: size for chunk, size in footprint.chunks.items() if size > chunks.get(chunk, 0)}
            variables |= footprint.variables
        return Footprint(chunks, frozenset(variables))

    def nbytes(self, space: Hashable = None) -> int:
        """In one space, or in all."""
        working = sum(size for chunk, size in self.chunks.items() if space in (None, chunk.space))
        return working + sum(variable.nbytes for home, variable in self.variables if space in (None, home))

    @property
    def arena_bytes(self) -> int:
        return sum(size for chunk, size in self.chunks.items() if chunk.pool == "arena")


class Client(Protocol):
    footprint: Footprint

    def unbind(self) -> None:
        """Lets go of the chunks."""


class Workspace:
    """A chunk grows when a larger program runs, and goes when no living one needs so much. Callers hold the lock."""

    def __init__(self) -> None:
        self.memories: dict[ChunkId, Memory] = {}
        self._clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self._most: Mapping[ChunkId, int] = {}
        self._counted = 0  # the clients that this was worked out for
        self._holders: dict[Pool, weakref.ref[Client]] = {}  # whose tensors the chunks of each pool hold
        self._latest: weakref.ref[Client] | None = None  # to enter, unless a chunk has gone since

    def footprint(self, *more: Footprint) -> Footprint:
        return Footprint.shared([*(client.footprint for client in self._clients), *more])

    def growth(self, footprint: Footprint, space: Hashable) -> int:
        """The bytes by which the chunks in that space grow when such a program enters."""
        held = {chunk: memory.nbytes for chunk, memory in self.memories.items()}
        return sum(max(0, size - held.get(x, 0)) for x, size in footprint.chunks.items() if x.space == space)

    def admit(self, client: Client) -> None:
        """Again if its footprint changes."""
        if self.holds(client, "arena"):  # its tensors have moved
            del self._holders["arena"]
        self._clients.add(client)
        self._count()

    def dismiss(self, client: Client) -> None:
        """It will not run again."""
        self._clients.discard(client)
        client.unbind()
        self._count()

    def holds(self, client: Client, pool: Pool) -> bool:
        return pool in self._holders and self._holders[pool]() is client

    def is_as_left_by(self, client: Client) -> bool:
        return self._latest is not None and self._latest() is client and self._counted == len(self._clients)

    def trim(self, io: bool) -> None:
        """Frees the chunks that are too large."""
        if self._counted != len(self._clients):
            self._count()
        for chunk in [chunk for chunk, memory in self.memories.items() if memory.nbytes > self._most.get(chunk, 0)]:
            if io or chunk.pool != "io":
                self._free(chunk)

    def enter(self, client: Client, devices: Sequence[Device[Any]]) -> None:
        """Makes all its chunks large enough, and its own."""
        chunks, holder = client.footprint.chunks, weakref.ref(client)
        self._latest = None
        for chunk in [chunk for chunk, memory in self.memories.items() if memory.nbytes < chunks.get(chunk, 0)]:
            self._free(chunk)
        for chunk, size in chunks.items():
            if chunk not in self.memories:
                self.memories[chunk] = next(x for x in devices if x.space == chunk.space).allocate(size)
            self._holders[chunk.pool] = holder
        self._latest = holder

    def _count(self) -> None:
        self._most, self._counted = self.footprint().chunks, len(self._clients)

    def _free(self, chunk: ChunkId) -> None:
        self._latest = None
        self._holders.pop(chunk.pool, None)
        for client in self._clients:
            client.unbind()
        del self.memories[chunk]
