"""Marks the edges of loops for the rules, and later makes each loop one node, whose body is compiled by itself."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..errors import UsageError
from ..ir import Computation, Node, Op, Variable, make, originating, toposort
from ..ir.kernel import is_alias
from ..ir.loops import AT, CARRY, ENTER, EXITS, FINAL, LOOP, STACK, Loop, has_loops, open_steps, sequence
from ..ir.node import STATE
from ..ir.types import INT32
from ..ops import Tensor
from ..ops.core import BROADCAST, HANDOVER, apply, cast, full
from ..ops.indexing import GATHER, SCATTER


def entered(computation: Computation) -> Computation:
    """With an `enter` wherever an op inside a loop reads a tensor from outside it."""
    order, new = toposort(computation.roots), dict[Node, Node]()
    steps, places = open_steps(order), {node: i for i, node in enumerate(order)}
    for node in order:
        inputs = [new[x] for x in node.inputs]
        for i, x in enumerate(node.inputs if node.op not in (AT, CARRY, LOOP, *EXITS) else ()):
            for step in sorted(steps[node] - steps[x], key=places.__getitem__) if x.number is None else ():
                origin = x.origin._replace(ancestor=None)  # a mark that goes is no change to x
                inputs[i] = Node(ENTER, (inputs[i], step), (), x.shape, x.dtype, origin, x.owner)
        new[node] = node.with_inputs(inputs)
    return computation.with_roots([new[root] for root in computation.roots])


def unentered(computation: Computation) -> Computation:
    return computation.rebuild(lambda node: node.inputs[0] if node.op is ENTER else node)


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    """Two computations that update the loop's `states`: its position, its carries, its stacks and its totals.

    Those and `operands` are variables only in name. They stand for tensors of the computation around the loop.
    """

    length: int
    start: Computation
    step: Computation
    operands: tuple[Variable, ...]
    states: tuple[Variable, ...]

    def __repr__(self) -> str:
        return f"{self.length} steps"


# To fusion these are given: their kernels are the body's.
REPEAT = Op("repeat", lambda *_: ((), INT32), given=True)  # the operands; a body
OUTCOME = Op(  # one of its states, by number, after the last step
    "outcome", lambda loop, i: ((state := loop.attrs[0].states[i]).shape, state.dtype), given=True
)


def _standing_for(node: Node) -> Tensor:
    variable = Variable.zeros(node.shape)
    variable.dtype = variable.stored = node.dtype
    return Tensor(Node(STATE, (), (variable,), node.shape, node.dtype, node.origin, None))


def _is_free(node: Node) -> bool:
    """Whether a kernel has it at no cost, and in less memory than a copy.

    So no two operands share memory, and tensors that were joined to take one binding stay one operand.
    """
    viewed = node
    while viewed.op.view:
        viewed = viewed.inputs[0]
    return node.op.generated or node.op is BROADCAST or is_alias(node) or (node.op.view and viewed.op is HANDOVER)


def _body(loop: Loop, around: Computation) -> tuple[Body, list[Node], dict[Node, int]]:
    """With its operands, and the number of each exit's state."""
    outside = toposort(loop.operands, lambda x: x.inputs * _is_free(x))
    operands = {x: _standing_for(x) for x in outside if not _is_free(x)}
    states = {x: _standing_for(x) for x in (loop.step, *loop.nexts, *(x for x in loop.exits if x.op is not FINAL))}
    position, new = states[loop.step], {x: y._node for x, y in (operands | states).items()}
    for node in toposort([*outside, *loop.results], lambda x: x.inputs * (x not in operands and x not in states)):
        if node.op.part in around.host_parts:
            raise UsageError(f"{node.op.part} cannot run on the CPU inside a GPU's loop (at {node.source})")
        with originating(node.origin, node.rules):
            if node.op is AT and node.inputs[1] is loop.step:
                table = Tensor(new[node.inputs[0]]).reshape(1, loop.steps.length, -1)
                row = replace(make(GATHER, [table._node, position.reshape(1, 1)._node]), dtype=node.dtype)
                new[node] = Tensor(row).reshape(node.shape)._node
            elif node not in new:
                new[node] = node.with_inputs([new[x] for x in node.inputs])

    def value(node: Node) -> Tensor:
        return cast(Tensor(new[node]), node.dtype.computed)

    order = loop.steps.order
    start, step = {loop.step: full((), order.start, INT32)}, {loop.step: position + order.step}
    for carry, following in loop.nexts.items():
        start[carry], step[carry] = value(carry.inputs[0]), value(following)
    for x in (x for x in loop.exits if x.op is not FINAL):
        with originating(x.origin, x.rules):
            if x.op is STACK:
                rows = [
                    states[x].reshape(1, len(order), -1),
                    position.reshape(1, 1),
                    value(x.inputs[0]).reshape(1, 1, -1),
                ]
                step[x] = apply(SCATTER, rows, "set").reshape(x.shape)
            else:
                start[x], step[x] = full(x.shape, 0), states[x] + value(x.inputs[0])

    def updating(values: dict[Node, Tensor]) -> Computation:
        updates = tuple({states[x]._node.attrs[0]: y._node} for x, y in values.items())
        return outlined(Computation((), {}, updates, host_parts=around.host_parts))

    variables = (tuple(x._node.attrs[0] for x in own.values()) for own in (operands, states))
    numbers = {x: list(states).index(x.inputs[0] if x.op is FINAL else x) for x in loop.exits}
    return Body(len(order), updating(start), updating(step), *variables), list(operands), numbers


def outlined(computation: Computation) -> Computation:
    """The computation with a `repeat` for each loop."""
    if not has_loops(toposort(computation.roots)):
        return computation
    new: dict[Node, Node] = {}
    for item in sequence(computation.roots):
        if isinstance(item, Loop):
            with originating(item.node.origin):
                body, operands, numbers = _body(item, computation)
                whole = make(REPEAT, [new[x] for x in operands], body)
                outcomes = {i: make(OUTCOME, [whole], i) for i in numbers.values()}
                new |= {x: outcomes[i] for x, i in numbers.items()}
        elif item not in new:
            new[item] = item.with_inputs([new[x] for x in item.inputs])
    return computation.with_roots([new[root] for root in computation.roots])
