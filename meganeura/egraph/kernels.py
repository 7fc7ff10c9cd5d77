"""A computation as flat tensors, and the kernels that are made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar

from ..ir import Computation, DType, Node, Shape, Target, Variable, make, originating, toposort
from ..ir.attention import SCORED
from ..ir.kernel import LOAD, TOGETHER, Fused, Kernel, Value, flat_form, is_alias
from ..ir.node import INPUT
from ..ir.op import Op
from ..ops import Tensor
from ..ops.indexing import GATHER
from ..ops.linalg import MATMUL
from ..passes.loops import OUTCOME, REPEAT, Body

Key = TypeVar("Key")
Outer = Callable[[Node], Node]
_MOST_VIEWS = 12  # in a row, each of which may nest the index one level deeper


@dataclass(frozen=True)
class KernelGraph:
    """Kernels, each after those that it reads from, and which of their tensors the computation asked for."""

    computation: Computation
    kernels: tuple[Fused, ...]
    outputs: Mapping[str, Node]
    updates: Mapping[Variable, Node]
    # For the body of each loop among the kernels: the kernels of its start, and of a step.
    bodies: Mapping[Body, tuple[KernelGraph, KernelGraph]] = field(default_factory=dict)

    def flat(self, outer: Outer = lambda x: x, times: int = 1) -> Iterator[tuple[Fused, int]]:
        """The kernels, with those of its body in the place of each loop, and how often each runs."""
        for fused in self.kernels:
            if body := body_of(fused):
                for part, count in zip(self.bodies[body], (1, body.length)):
                    homes = {node: variable for variable, node in part.updates.items()}
                    yield from part.flat(outer_tensors(body, fused.renamed(outer), homes), times * count)
            else:
                yield fused.renamed(outer), times


def outer_tensors(body: Body, loop: Fused, homes: Mapping[Node, Variable]) -> Outer:
    """What gives the tensor around the loop for one of its body's variables, or for a result that has a home in one."""
    tensors = dict(zip((*body.operands, *body.states), (*loop.reads, *loop.writes)))
    return lambda x: tensors[variable] if (variable := x.variable or homes.get(x)) else x


def body_of(fused: Fused) -> Body | None:
    return fused.kernel.values[0].attrs[0] if fused.kernel.values[0].op is REPEAT else None


class FlatGraph:
    """The tensors of a computation with reshapes seen through. Each of `roots` needs a kernel."""

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.inputs: dict[Node, tuple[Node, ...]] = {}
        self.forms: dict[Node, tuple[Op, tuple[Any, ...]]] = {}
        self._source: dict[Node, Node] = {}
        for node in toposort(computation.roots):
            self._add(node)
        self.outputs = {name: self._root([node]) for name, node in computation.outputs.items()}
        groups = [(group, self._root(list(group.values()))) for group in computation.updates]
        self.loops = [node for node in self.inputs if node.op is REPEAT]
        operands = (self._source[x] for loop in self.loops for x in loop.inputs if not self._source[x].op.given)
        self.roots = list(dict.fromkeys([*self.outputs.values(), *(root for _, root in groups), *operands]))
        # A group of updates writes tensors of its own, even if another kernel stores the same values.
        self.writes = {
            root: tuple(map(replace, root.inputs))
            for root in self.roots
            if len(root.inputs) > 1 and root.op is TOGETHER
        }
        self.updates = {
            variable: node for group, root in groups for variable, node in zip(group, self.writes.get(root, [root]))
        }
        # A kernel reads only earlier tensors, so what follows from the batch alone is first: the count of its labels.
        later: set[Node] = set()
        for node, inputs in self.inputs.items():
            if node.variable or node.op in (MATMUL, OUTCOME) or node.op.writes_itself or not later.isdisjoint(inputs):
                later.add(node)
        self.nodes = sorted(self.inputs, key=lambda node: -1 if node.op.given and not node.inputs else node in later)

    def backward_pass(self) -> set[Node]:
        """What a step's loss does not depend on."""
        loss = self.outputs.get("loss")
        return self.inputs.keys() - toposort([loss]) if loss else set()

    def _add(self, node: Node) -> None:
        if is_alias(node):
            self._source[node] = self._source[node.inputs[0]]
        else:
            self._source[node] = node
            self.inputs[node] = tuple(self._source[child] for child in node.inputs if not node.op.given)
            self.forms[node] = flat_form(node)

    def source(self, node: Node) -> Node:
        """The tensor that the node is, element for element."""
        return self._source[node]

    def _root(self, nodes: Sequence[Node]) -> Node:
        first = nodes[0]
        if len(nodes) == 1 and not self._source[first].op.given:
            return self._source[first]
        self._add(root := Node(TOGETHER, tuple(nodes), (), first.shape, first.dtype, first.origin, None))
        return root

    def relays(self) -> set[Node]:
        """The views that are stored so that no kernel has to follow a long chain of them."""
        chain: dict[Node, int] = {}
        for node in self.nodes:
            if node.op.view:
                chain[node] = chain.get(self.inputs[node][0], 0) % _MOST_VIEWS + 1
        return {node for node, length in chain.items() if length == _MOST_VIEWS}

    def room(self, node: Node, target: Target) -> int:
        """How many tensors the node's kernel may bind beside its own. The host binds all of an op's operands."""
        room = target.max_buffers - len(self.writes.get(node, [node]))
        return max(room, len(node.inputs)) if node.op.part in self.computation.host_parts else room

    def kernel(self, roots: Sequence[Key], resolve: Callable[[Key], tuple[Node, Sequence[Key] | None]]) -> Fused:
        """Builds a kernel from its results down. `resolve` gives a key's tensor and operands; None means a load."""
        first, members = resolve(roots[0])
        results = members if first.op is TOGETHER and members else roots
        values: dict[Value, int] = {}
        position: dict[Key, int] = {}
        reads: dict[Node, int] = {}
        computed: dict[Node, None] = {}
        for key in toposort(results, lambda key: resolve(key)[1] or ()):
            node, operands = resolve(key)
            op, attrs = (LOAD, (reads.setdefault(node, len(reads)),)) if operands is None else self.forms[node]
            if operands is not None:
                computed[node] = None
            value = Value(op, tuple(position[operand] for operand in operands or ()), attrs, node.dtype, node.size)
            position[key] = _expand(node, value, values) if op.expansion else values.setdefault(value, len(values))
        writes = self.writes.get(first) or tuple(resolve(root)[0] for root in roots)
        stores = tuple((position[key], len(reads) + i) for i, key in enumerate(results))
        kernel = Kernel(tuple(values), stores, tuple(x.dtype for x in (*reads, *writes)))
        return Fused(kernel, tuple(reads), writes, tuple(computed))

    def _as_kernel(self, loop: Node) -> Fused:
        """The scheduler takes a loop for one kernel, until it gives out addresses."""
        reads, used = tuple(map(self.source, loop.inputs)), {x.attrs: x for x in self.inputs if x.inputs == (loop,)}
        with originating(loop.origin):
            writes = tuple(used.get((i,)) or make(OUTCOME, [loop], i) for i in range(len(loop.attrs[0].states)))
        return Fused(Kernel((Value(REPEAT, (), loop.attrs, loop.dtype, 1),), (), ()), reads, writes)

    def finish(self, kernels: Sequence[Fused], fuse: Callable[[Computation], KernelGraph]) -> KernelGraph:
        """Each kernel goes where the graph first needs the result that it is named for. `fuse` is for loops' bodies."""
        places, loops = {node: i for i, node in enumerate(self.inputs)}, list(map(self._as_kernel, self.loops))
        places |= {fused.writes[0]: places[loop] for fused, loop in zip(loops, self.loops)}
        kernels, bodies = [*kernels, *loops], [loop.attrs[0] for loop in self.loops]
        places |= {writes[0]: places[root] for root, writes in self.writes.items()}
        writers = {node: i for i, fused in enumerate(kernels) for node in fused.writes}
        needed = sorted(range(len(kernels)), key=lambda i: places[kernels[i].writes[0]])
        order = toposort(needed, lambda i: [writers[x] for x in kernels[i].reads if x in writers])
        fused = {body: (fuse(body.start), fuse(body.step)) for body in bodies}
        return KernelGraph(self.computation, tuple(kernels[i] for i in order), self.outputs, self.updates, fused)


@lru_cache(maxsize=256)
def _expansion(op: Op, shape: Shape, dtype: DType, attrs: tuple[Any, ...]) -> Kernel:
    """As a kernel that loads the op's one operand."""
    assert op.expansion
    operand = make(INPUT, (), "operand", shape, dtype)
    graph = FlatGraph(Computation((operand,), {"result": op.expansion(Tensor(operand), *attrs)._node}))
    return graph.kernel(graph.roots, lambda x: (x, None if x is operand else graph.inputs[x])).kernel


def _expand(node: Node, whole: Value, values: dict[Value, int]) -> int:
    """Adds the values of the node's expansion to a kernel's, and gives the position of the last."""
    positions: list[int] = []
    for value in _expansion(node.op, node.inputs[0].shape, node.inputs[0].dtype, node.attrs).values:
        own = value._replace(args=tuple(positions[arg] for arg in value.args))
        positions.append(whole.args[0] if value.op is LOAD else values.setdefault(own, len(values)))
    return positions[-1]


def score_operands(graph: FlatGraph, node: Node) -> tuple[Node, ...]:
    """The bias and dropout operands of an attention pass, which are as large as its scores, and have no other role."""
    if node.op.archetype != "attention":
        return ()
    given = node.attrs[0].named(graph.inputs[node]).items()
    others = [x for role, x in given if role not in SCORED]
    return tuple(x for _, x in given if x not in others)


def unfused(computation: Computation) -> KernelGraph:
    """A kernel for every op. Views and constants stay index maps and literals of the kernel that reads them."""
    graph = FlatGraph(computation)
    stored = {node for node in graph.nodes if not (node.op.view or node.op.generated)}
    stored |= graph.relays()
    stored |= {*graph.roots, *(graph.inputs[node][0] for node in graph.nodes if node.op is GATHER)}

    def kernel(root: Node) -> Fused:
        return graph.kernel(
            [root], lambda node: (node, None if node in stored and node is not root else graph.inputs[node])
        )

    return graph.finish([kernel(node) for node in graph.nodes if node in stored and not node.op.given], unfused)
