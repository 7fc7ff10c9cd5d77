"""What must hold of every schedule. A software adapter runs a pack's members in turn, and so hides their races."""

from itertools import permutations

import meganeura as mn
from meganeura.passes.resolve import Resolved
from meganeura.pipeline.settings import Settings
from meganeura.pipeline.stages import Stages
from meganeura.schedule import Region


def planned(function, arrays, device, optimize=True, memory_limit=None):
    """The function's stages, with no kernel compiled."""
    resolved = Resolved(mn.trace(function, *arrays)._computation(), training=False, optimize=optimize)
    settings = Settings(
        device, optimize=optimize, on_cpu=(), seed=0, rules=(), memory_limit=memory_limit, tune=False, threads=None
    )
    return Stages(resolved, resolved.computation, settings)


def overlap(a, b):
    if not (isinstance(a, Region) and isinstance(b, Region)):
        return a is b
    return a.chunk == b.chunk and a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes


def written(launch):
    return [launch.slots[slot] for _, slot in launch.kernel.stores]


def check_packs(plan):
    assert [i for pack in plan.packs for i in pack] == list(range(len(plan.launches)))
    for pack in plan.packs:
        for writer, other in permutations(plan.launches[pack.start : pack.stop], 2):
            assert not any(overlap(a, b) for a in written(writer) for b in other.slots)


def check_schedule(schedule):
    """No members of a pack collide, and every read finds its own tensor: an old variable, not the updated one."""
    holds = []  # on each device, where every intact tensor is
    for plan in schedule.plans:
        check_packs(plan)
        holds.append({schedule.computation.inputs[i]: x.region for i, x in plan.inputs.items()})
    updated = set()

    def read(device, node, place):
        assert holds[device][node] == place if isinstance(place, Region) or node.op != "state" else place not in updated
        assert isinstance(place, Region) or node.op != "state" or place is node.attrs[0]

    def write(device, node, place):
        if isinstance(place, Region):
            assert place.offset + place.nbytes <= schedule.plans[device].chunks[place.chunk]
        updated.add(place)
        holds[device] = {x: there for x, there in holds[device].items() if not overlap(there, place)} | {node: place}

    for device, transfers, span, arrivals in schedule.phases:
        for node, (source, destination) in zip(arrivals, transfers, strict=True):
            read(1 - device, node, source)
            write(device, node, destination)
        plan = schedule.plans[device]
        for launch in (plan.launches[i] for pack in plan.packs[span.start : span.stop] for i in pack):
            for node, place in zip(launch.fused.reads, launch.slots):
                read(device, node, place)
            for node, place in zip(launch.fused.writes, written(launch)):
                write(device, node, place)
    for plan, held in zip(schedule.plans, holds):
        assert {x.region for x in plan.outputs.values()} <= set(held.values())
