"""Images on disk, by all that they depend on: the graph, the settings and the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..ir import Variable, toposort
from ..runtime import Device, Image, open_device
from ..runtime.image import Call, Port, Side, Turn
from ..schedule import Location, Region
from .disk import Record
from .stages import Stages


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


class Entry:
    """The place of one program in the cache. Variables go by their order in the graph."""

    def __init__(self, stages: Stages) -> None:
        whole, settings, device = stages.whole, stages.settings, stages.settings.device
        assert isinstance(device, Device)
        self._device, self._threads, self._numbers = device, settings.threads, dict[Variable, int]()
        self._tuned = settings.tuned
        ids: dict[Any, int] = {}
        lines: list[Any] = [device.identity, settings.rules, sorted(settings.on_cpu)]
        lines += [settings.optimize, settings.greedy, settings.memory_limit, settings.tune]
        lines += [stages.reserved, stages.lasting]
        for node in toposort([*whole.inputs, *whole.roots]):
            ids[node] = len(ids)
            attrs = self._describe(node.attrs[0]) if node.variable else node.attrs[node.is_input :]
            lines.append((node.op, [ids[child] for child in node.inputs], attrs))
        lines += [len(whole.inputs), {name: ids[node] for name, node in whole.outputs.items()}]
        lines += [[(self._describe(v), v in whole.on_cpu, ids[x]) for v, x in group.items()] for group in whole.updates]
        self._record = Record("plans", lines)

    def _describe(self, variable: Variable) -> tuple[Any, ...]:
        return self._numbers.setdefault(variable, len(self._numbers)), variable.kind, variable.shape, variable.dtype

    def store(self, image: Image, devices: Sequence[Device[Any]], figures: dict[str, Any]) -> None:
        def plain(value: Variable | range) -> Any:
            return self._numbers[value] if isinstance(value, Variable) else [value.start, value.stop]

        sides = [(*side[:-1], list(side.variables.items())) for side in image.sides]
        parts = {"sides": sides, "turns": image.turns, "devices": [x.identity for x in devices], "figures": figures}
        self._record.write({**parts, "tuned": self._tuned}, plain)

    def load(self) -> tuple[Image, list[Any], dict[str, Any]] | None:
        """What `store` was given."""
        if (parts := self._record.read()) is None:
            return None
        variables = list(self._numbers)
        devices: list[Any] = [self._device, *(open_device("cpu", self._threads) for _ in parts["devices"][1:])]
        if [getattr(device, "identity", None) for device in devices] != parts["devices"]:
            return None
        if any(self._tuned.get(key, variant) != variant for key, variant in parts["tuned"].items()):
            return None
        self._tuned.update(parts["tuned"])

        def place(value: Any) -> Location:
            return variables[value] if isinstance(value, int) else Region(*value)

        def port(region: list[int], shape: list[int], dtype: Any) -> Port:
            return Port(Region(*region), tuple(shape), dtype)

        sides = [
            Side(
                [device.Code(*_frozen(code)) for code in codes],
                [Call(code, tuple(map(place, slots))) for code, slots in calls],
                [range(*pack) for pack in packs],
                chunks,
                ports,
                {int(i): port(*value) for i, value in inputs.items()},
                {name: port(*value) for name, value in outputs.items()},
                {variables[number]: written for number, written in used},
            )
            for device, (codes, calls, packs, chunks, ports, inputs, outputs, used) in zip(devices, parts["sides"])
        ]
        turns = [
            Turn(side, [(place(source), place(destination)) for source, destination in transfers], range(*packs))
            for side, transfers, packs in parts["turns"]
        ]
        return Image(sides, turns), devices, parts["figures"]
