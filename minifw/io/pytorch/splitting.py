"""A recorded graph as a function that calls nets, and PyTorch for what lies between them."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from minifw.io.pytorch.emitting import Emitter
from minifw.io.pytorch.facts import SYMBOLIC, facts_of, make_root, needs_grad, root_of, written_roots
from minifw.io.pytorch.piece import Piece
from minifw.io.pytorch.piece_nets import PieceNet


def _roots_read(node: Node) -> set[Node]:
    """With the numbers that its views take."""
    roots = set()
    for x in node.all_input_nodes:
        roots |= _roots_read(x) if facts_of(x).base else {x}
    return roots


def _watched(graph: Graph) -> set[Node]:
    """The outputs that the graph goes on from. A user may ask for their gradients, so autograd must pass through them.

    PyTorch takes those that are views.
    """
    output = graph.output_node()

    def goes_on(y: Node) -> bool:
        readers = (facts_of(user) for user in y.users if user is not output)
        return any((reader.needs_grad or reader.base) and y not in reader.writes for reader in readers)

    watched = {y for y in output.all_input_nodes if needs_grad(y) and goes_on(y)}
    for view in watched:
        make_root(view)
    return watched


def _keep_shared_writes(nodes: list[Node]) -> None:
    """A net would not see such a write through the other root."""
    for facts in map(facts_of, nodes):
        if any(facts_of(root_of(x)).is_shared for x in facts.writes):
            facts.refusal = facts.refusal or "it changes a tensor that an operator in PyTorch shares"


def _stretches(nodes: list[Node], watched: set[Node]) -> list[Node | list[Node]]:
    """Runs of nodes for a net, and nodes that stay. One that has nothing to do with a run goes ahead of it."""
    steps: list[Node | list[Node]] = []
    run: list[Node] = []
    touched: set[Node] = set()
    made: set[Node] = set()
    for node in nodes:
        facts = facts_of(node)
        tensors = {x for x in _roots_read(node) if not isinstance(facts_of(x).result, SYMBOLIC)}
        if facts.refusal:
            ends_run = bool(facts.writes) or facts.is_opaque or not touched.isdisjoint(tensors)
        else:
            passed_on = tensors.difference(map(root_of, facts.writes))
            ends_run = facts.needs_grad and not made.isdisjoint(watched & passed_on)
        if run and ends_run:
            steps.append(run)
            run = []
            touched = set()
            made = set()
        if facts.refusal:
            steps.append(node)
        else:
            run.append(node)
            touched |= {node, *tensors}
            made |= {node, *map(root_of, facts.writes)}
    return [*steps, run] if run else steps


def split(graph: Graph, with_grad: bool, leaves_grad: bool, fixes_weights: bool) -> Callable[..., Any]:
    """Gradients are enabled or not as the function starts, and as it ends."""
    watched = _watched(graph)
    nodes = [node for node in graph.nodes if node.op == "call_function" and not facts_of(node).base]
    _keep_shared_writes(nodes)
    written = written_roots(graph)
    steps = _stretches(nodes, watched)
    last_reader: dict[Node, int] = {}
    for i, step in enumerate([*steps, graph.output_node()]):
        for node in step if isinstance(step, list) else [step]:
            last_reader.update(dict.fromkeys(_roots_read(node), i))
    emitter = Emitter(graph.find_nodes(op="placeholder"), with_grad)
    for i, step in enumerate(steps):
        if isinstance(step, Node):
            emitter.run(step)
            continue
        net = PieceNet(step, [node for node in step if last_reader.get(node, i) > i])
        if not net.outputs:
            continue
        fixed = [x for x in net.inputs if fixes_weights and facts_of(x).is_state and x not in written]
        emitter.set_grad(net.with_grad)
        call = emitter.graph.call_function(Piece(net, fixed), tuple(map(emitter.read, net.inputs)))
        for position, node in enumerate(net.results):
            emitter.copies[node] = emitter.graph.call_function(operator.getitem, (call, position))
    return emitter.function(graph.output_node().args[0], leaves_grad)
