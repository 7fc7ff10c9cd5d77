"""What the compiled devices share: the store that holds variables, and the form of a loaded plan."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np

from ..ir import DType, Shape, Target, Variable
from ..ir.kernel import Kernel
from ..ir.types import DTYPES
from ..process import turn
from ..schedule import Location, Region
from ..schedule.memory import Arena
from .image import Side


class Memory(ABC):
    """One allocation on a device. Data goes in and out as bytes."""

    nbytes: int

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> np.ndarray: ...

    @abstractmethod
    def write(self, offset: int, data: np.ndarray) -> None: ...


Timer = Callable[[], list[tuple[Sequence[int], float]]]
M = TypeVar("M", bound=Memory)


def typed(data: np.ndarray, shape: Shape, dtype: DType) -> np.ndarray:
    return data.view(DTYPES[dtype].storage).reshape(shape).astype(dtype, copy=False)


@dataclass(frozen=True)
class _Place:
    """A variable's room in a chunk of the store. The chunk is freed with the last of its variables."""

    memory: Memory
    region: Region
    shape: Shape
    dtype: DType

    def read(self) -> np.ndarray:
        return typed(self.memory.read(self.region.offset, self.region.nbytes), self.shape, self.dtype)

    def write(self, value: np.ndarray) -> None:
        self.memory.write(
            self.region.offset, np.ascontiguousarray(value, DTYPES[self.dtype].storage).reshape(-1).view(np.uint8)
        )


class Device(ABC, Generic[M]):
    name: str
    target: Target
    capacity: float  # in bytes; infinite where the device itself refuses what it cannot hold
    Code: ClassVar[Callable[..., Any]]  # a record of numbers and text

    @property
    def identity(self) -> str:
        """All that its plans and code depend on."""
        return repr((self.name, self.target))

    @property
    def store(self) -> Hashable:
        """Devices with the same one share their copies of variables."""
        return self

    @abstractmethod
    def allocate(self, nbytes: int) -> M: ...

    @abstractmethod
    def emit(self, kernel: Kernel, variant: int = 0) -> Any:
        """The kernel as a `Code`, or None past its last variant. The first is the default."""

    def scratch_bytes(self, codes: Iterable[Any]) -> int:
        """The working memory that running them takes."""
        return 0

    @abstractmethod
    def source(self, code: Any, name: str) -> str:
        """Its text, without the prelude."""

    @abstractmethod
    def load(self, side: Side) -> Executable:
        """Builds its code. It runs once it is bound to working memory."""

    def read_all(self, ranges: Sequence[tuple[M, int, int]]) -> list[np.ndarray]:
        """The bytes of each (memory, offset, length)."""
        return [memory.read(offset, nbytes) for memory, offset, nbytes in ranges]

    def house(self, variables: Iterable[Variable]) -> None:
        """Gives the variables that are new here a place in the store, where every program on this device finds them."""
        new = [variable for variable in variables if self.store not in variable.places]
        # Moments and sums start blank. They lie apart, so that weights which outlive their trainer do not hold them.
        for group in ([x for x in new if not x._blank], [x for x in new if x._blank]):
            arena = Arena(self.target)
            regions = {variable: arena.take(variable.nbytes) for variable in group}
            chunks = [self.allocate(size) for size in arena.sizes]
            for variable, region in regions.items():
                variable.settle(self.store, _Place(chunks[region.chunk], region, variable.shape, variable.dtype))


class Executable(ABC):
    """One device's share of a program, as code."""

    dispatches: int

    def __init__(self, device: Device[Any], side: Side) -> None:
        self.device, self.side = device, side
        self.chunks: Sequence[Any] = ()
        self._version = -1
        with turn:
            device.house(side.variables)

    @abstractmethod
    def bind(self, chunks: Sequence[Any]) -> None:
        """Takes memory for each of the side's chunks, and then for its scratch if it has any. It may be larger."""

    @abstractmethod
    def unbind(self) -> None:
        """Lets go of that memory."""

    @abstractmethod
    def upload(self, inputs: Sequence[np.ndarray]) -> None: ...

    @abstractmethod
    def launch(self, packs: range) -> None:
        """Starts those packs. It may return before the device is done."""

    @abstractmethod
    def timer(self, packs: Sequence[range]) -> Timer:
        """What runs the calls, packed as given, at least once, and gives each dispatch's calls and seconds."""

    def bring_variables(self) -> None:
        if self._version != Variable.version:
            for variable, writing in self.side.variables.items():
                variable.bring_to(self.device.store, writing)
            self._version = Variable.version

    def locate(self, slot: Location) -> tuple[Any, int, int]:
        """The memory, offset and length of a kernel's slot."""
        if isinstance(slot, Region):
            return self.chunks[slot.chunk], slot.offset, slot.nbytes
        place = cast(_Place, slot.places[self.device.store])
        return place.memory, place.region.offset, place.region.nbytes
