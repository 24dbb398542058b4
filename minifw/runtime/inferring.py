"""From calls to a graph: the shape rules give each tensor's type, and arithmetic on shapes is done on the way."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from minifw.compiler.trace.primitives.ragged import StepRows
from minifw.ops.definition import known_elements, output_types
from minifw.ops.shape_rules import MAX_RANK, require_rank, require_size
from minifw.refusals import Refusal
from minifw.runtime.definitions import Definition
from minifw.runtime.graph import Call, Node, Tensor
from minifw.system.capacity import shortage
from minifw.system.devices import CPU
from minifw.tensor_types import TensorType

MAX_EVALUATED = 1 << 22
"""The most elements of a tensor on the way to a setting."""


def infer_node(call: Call, scope: Mapping[str, Tensor]) -> Node:
    """Apply an operator's shape rule to the tensors that its input names lead to."""
    node = Node(call, [scope[name] for name in call.inputs], [])
    try:
        call.check_inputs(node.inputs)
        types = output_types(call.op, [x.type for x in node.inputs])
        for name, port, y in zip(call.outputs, call.op.output_ports, types, strict=True):
            _check_limits(name, y)
            node.outputs.append(Tensor(name, y, call.device_at(port)))
    except Refusal as refusal:
        raise node.error(refusal) from None
    has_only_row_kernel = call.device != CPU and isinstance(call.op.ragged_primitive, StepRows)
    node.updates_rows = has_only_row_kernel or call.op.updates_rows([x.type for x in node.inputs])
    return node


def _check_limits(name: str, y: TensorType) -> None:
    if len(y.shape) > MAX_RANK:
        require_rank(f"output {name!r}", y.shape)
    if min(y.shape, default=0) < 0:
        raise Refusal(f"output {name!r} would have the shape {y.shape}")
    require_size(f"output {name!r}", y)


def _check_memory(nodes: Sequence[Node], scope: Mapping[str, Tensor]) -> None:
    """Every plan stores the main results that nothing reads. The system might grant each, and then kill the process."""
    read = {x for node in nodes for x in node.inputs}
    mains = [(y, node) for node in nodes for y in node.outputs[:1] if y.device == CPU]
    results = {node: y.type.nbytes for y, node in mains if y not in read and scope[y.name] is y}
    if problem := shortage(sum(results.values())):
        largest = max(results, key=results.__getitem__)
        others = len(results) - 1
        whose = f"with those of {others} more operators, its results" if others else "its results"
        raise largest.error(f"{whose} take {problem}")


def build_graph(calls: Iterable[Call], scope: dict[str, Tensor]) -> list[Node]:
    """The nodes of `calls`. `scope` starts with the inputs, and ends with each name's last tensor."""
    nodes = []
    for call in calls:
        nodes.append(node := infer_node(call, scope))
        if call.is_evaluated:
            evaluate(node)
        scope.update((y.name, y) for y in node.outputs)
    _check_memory(nodes, scope)
    return nodes


def evaluate(node: Node) -> None:
    """If the elements of all its inputs are known, run its definition now, and give its outputs theirs."""
    if node.is_known or any(x.type.value is None for x in node.inputs):
        return
    if any(y.type.size > MAX_EVALUATED for y in node.outputs):
        return
    definition = Definition(node)
    try:
        with np.errstate(all="ignore"):
            results = definition(np, [known_elements(x.type) for x in node.inputs])
    except Exception as problem:
        definition.fail(problem)
    for y, result in zip(node.outputs, results, strict=True):
        y.type = TensorType.holding(result, y.type.quantization)
