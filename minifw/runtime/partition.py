"""Dividing a graph among executables: a compiled one for each stretch on one device, and definitions for the rest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from minifw.backends.interface import Executable
from minifw.backends.registry import backend_for
from minifw.backends.stage_info import StageInfo
from minifw.backends.values import Value
from minifw.runtime.definitions import Interpreted, known_value
from minifw.runtime.graph import Node, Tensor
from minifw.runtime.int8_values import MarkingExecutable
from minifw.runtime.ragged import Ragged
from minifw.system.devices import CPU


class Wired(NamedTuple):
    """An executable, with the tensors that it takes and gives."""

    executable: Executable
    inputs: list[Tensor]
    outputs: list[Tensor]


def interpreted(node: Node, compiled: bool = False) -> Wired:
    """A node that is not traced. In a `compiled` plan it may have a ragged kernel."""
    executable = Ragged(node, compiled) if node.updates_rows or node.call.is_ragged else Interpreted(node)
    return Wired(executable, node.reads, node.outputs)


class _Known(Executable):
    """Gives outputs on the CPU whose elements planning has found, such as a shape."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._values = [known_value(y.type) for y in tensors]

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        return self._values

    def explain(self) -> list[StageInfo]:
        return []

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[float]]:
        return self._values, []


def _is_compiled(node: Node) -> bool:
    """It holds only numbers, and needs nothing of another device but inputs that can be copied over beforehand."""
    call = node.call
    if node.updates_rows or call.is_ragged:
        return False
    if not all(x.type.dtype.kind in "biuf" and x.device in (call.device, CPU) for x in (*node.inputs, *node.outputs)):
        return False
    if call.device == CPU:
        return True
    stays = all(y.device == call.device or y.type.value is not None for y in node.outputs)
    return stays and not any(call.inputs_in(call.op.traits.host))


def _put_off(nodes: Sequence[Node], is_late: Callable[[Node], bool]) -> Sequence[Node]:
    """Some nodes, with all that needs their results, behind the others. Neither kind then cuts the other's work."""
    if not any(map(is_late, nodes)):
        return nodes
    late: set[Tensor] = set()
    for node in nodes:
        if is_late(node) or not late.isdisjoint(node.inputs):
            late.update(node.outputs)
    return sorted(nodes, key=lambda node: not late.isdisjoint(node.outputs))


def _compiled(nodes: Sequence[Node], wanted: Sequence[Tensor]) -> Iterator[Wired]:
    from minifw.runtime.compiling import trace_nodes  # the compiler is loaded only by programs that need it

    device = nodes[0].call.device
    backend = backend_for(device)
    known = [y for y in wanted if y.device == CPU and y.type.value is not None]
    trace, inputs, outputs = trace_nodes(nodes, {*wanted} - {*known}, backend)
    executable = backend.compile(trace)
    marks = {i: y.type.quantization for i, y in enumerate(outputs) if y.type.quantization}
    yield Wired(MarkingExecutable(executable, marks) if marks else executable, inputs, outputs)
    if known:
        yield Wired(_Known(known), [], known)


def partition(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> Iterator[Wired]:
    """The host's work comes first, so that a GPU's is one stretch. Tables change last, when all has been checked."""
    compiles = {node: _is_compiled(node) for node in nodes}
    nodes = _put_off(nodes, lambda node: node.call.device != CPU and compiles[node])
    nodes = _put_off(nodes, lambda node: node.call.device != CPU)
    nodes = _put_off(nodes, lambda node: node.updates_rows)
    stretches = [list(stretch) for _, stretch in groupby(nodes, lambda node: (node.call.device, compiles[node]))]
    last_reader = {x: i for i, stretch in enumerate(stretches) for node in stretch for x in node.reads}
    last_reader.update(dict.fromkeys(outputs, len(stretches)))
    for i, stretch in enumerate(stretches):
        if compiles[stretch[0]]:
            yield from _compiled(stretch, [y for node in stretch for y in node.outputs if last_reader.get(y, i) > i])
        else:
            yield from (interpreted(node, compiled=True) for node in stretch)
