"""What a run time is: a `Device`, which allocates memory, and a `Launcher`, which runs a plan on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np

from ..ir import Target, Variable
from ..ir.kernel import Kernel
from ..process import lock
from ..schedule import Location, Plan, Region, TypedRegion
from ..schedule.memory import Block, lay_out


class CodeLaunch(NamedTuple):
    code: Any  # what the device's `emit` gave for the kernel
    slots: tuple[Location, ...]


class Memory(ABC):
    """One allocation on a device. Data goes in and out as bytes."""

    nbytes: int

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> np.ndarray: ...

    @abstractmethod
    def write(self, offset: int, data: np.ndarray) -> None: ...

    def read_tensor(self, tensor: TypedRegion) -> np.ndarray:
        _, offset, nbytes = tensor.region
        held = tensor.within(self.read(offset, nbytes), offset)
        return held if tensor.dtype.is_narrow else tensor.dtype.unpack(held)


_ALONE = 2**23  # bytes
Timer = Callable[[], list[tuple[Sequence[int], float]]]
M = TypeVar("M", bound=Memory)


class _Replica(NamedTuple):
    """A variable's copy, in a chunk that is freed with the last of its variables."""

    memory: Memory
    tensor: TypedRegion

    def read(self) -> np.ndarray:
        return self.memory.read_tensor(self.tensor)

    def write(self, value: np.ndarray) -> None:
        data = np.ascontiguousarray(value, self.tensor.dtype.storage).reshape(-1).view(np.uint8)
        self.memory.write(self.tensor.region.offset, np.pad(data, (0, 2)) if data.size % 4 else data)


class Device(ABC, Generic[M]):
    name: str
    target: Target
    capacity: float  # in bytes; infinite where the device itself refuses what it cannot hold
    space: Hashable  # its memory. Devices with the same one share their replicas of variables
    Code: ClassVar[type]  # a record of numbers and text

    @property
    def identity(self) -> str:
        """All that its plans and code depend on."""
        return repr((self.name, self.target))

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
    def load(self, plan: Plan[CodeLaunch]) -> Launcher:
        """Builds its code. It runs once it is bound to working memory."""

    def read_all(self, ranges: Sequence[tuple[M, int, int]]) -> list[np.ndarray]:
        """The bytes of each (memory, offset, length)."""
        return [memory.read(offset, nbytes) for memory, offset, nbytes in ranges]

    def allocate_variables(self, variables: Iterable[Variable]) -> None:
        """Gives the variables that are new here a replica, which every program on this device uses."""
        # By size, so that a GPU's pack needs one binding for those that it updates as vectors, and one for the others.
        new = sorted((x for x in variables if self.space not in x.replicas), key=lambda x: x.nbytes)
        # Moments and sums start blank. They lie apart, so that weights which outlive their trainer do not hold them.
        # A large narrow weight lies alone, for it leaves its place if it is widened.
        alone = {x: [x] for x in new if x.stored.is_narrow and x.nbytes >= _ALONE}
        for group in (
            [x for x in new if not x._blank and x not in alone],
            [x for x in new if x._blank],
            *alone.values(),
        ):
            regions, sizes = lay_out([Block(x.nbytes) for x in group], self.target)
            chunks = [self.allocate(size) for size in sizes]
            for x, region in zip(group, regions):
                x.settle(self.space, _Replica(chunks[region.chunk], TypedRegion(region, *x.layout)))


class Launcher(ABC):
    """Runs one plan on its device."""

    dispatches: int

    def __init__(self, device: Device[Any], plan: Plan[CodeLaunch]) -> None:
        self.device, self.plan = device, plan
        self.codes = list(dict.fromkeys(launch.code for launch in plan.launches))
        self.chunks: Sequence[Any] = ()
        self._version = -1
        with lock:
            device.allocate_variables(plan.variables)

    @abstractmethod
    def bind(self, chunks: Sequence[Any]) -> None:
        """Takes memory for each of the plan's chunks, and then for its scratch if it has any. It may be larger."""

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
        """What runs the launches, packed as given, at least once, and gives each dispatch's launches and seconds."""

    def bring_variables(self) -> None:
        if self._version != Variable.version:
            for variable, writing in self.plan.variables.items():
                variable.bring_to(self.device.space, writing)
            self._version = Variable.version

    def locate(self, slot: Location) -> tuple[Any, int, int]:
        """The memory, offset and length of a kernel's slot."""
        if isinstance(slot, Region):
            return self.chunks[slot.chunk], slot.offset, slot.nbytes
        memory, tensor = cast(_Replica, slot.replicas[self.device.space])
        return memory, *tensor.region[1:]
