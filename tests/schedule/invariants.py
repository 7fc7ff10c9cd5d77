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
    settings = Settings.of(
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
    holds = []  # on each side, where every intact tensor is
    for plan in schedule.plans:
        check_packs(plan)
        holds.append(dict(zip(plan.computation.inputs, plan.inputs)))
    updated = set()

    def read(side, node, place):
        assert holds[side][node] == place if isinstance(place, Region) or node.op != "state" else place not in updated
        assert isinstance(place, Region) or node.op != "state" or place is node.attrs[0]

    def write(side, node, place):
        if isinstance(place, Region):
            assert place.offset + place.nbytes <= schedule.plans[side].chunks[place.chunk]
        updated.add(place)
        holds[side] = {x: there for x, there in holds[side].items() if not overlap(there, place)} | {node: place}

    for side, transfers, span in schedule.segments:
        for node, source, destination in transfers:
            read(1 - side, node, source)
            write(side, node, destination)
        plan = schedule.plans[side]
        for launch in (plan.launches[i] for pack in plan.packs[span.start : span.stop] for i in pack):
            for node, place in zip(launch.fused.reads, launch.slots):
                read(side, node, place)
            for node, place in zip(launch.fused.writes, written(launch)):
                write(side, node, place)
    for plan, held in zip(schedule.plans, holds):
        assert set(plan.outputs.values()) <= set(held.values())
