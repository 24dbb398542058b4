"""If, Loop and Scan. What their graphs read from outside becomes inputs of the operator."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from minifw.io.building.operator_builder import free_symbols
from minifw.io.building.symbols import Step, Symbol
from minifw.io.mobile_exporter import make_op
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import exports, imports
from minifw.ops.shape_rules import resolve_axis
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.tensors import data_type_of
from minifw.refusals import require
from minifw.tensor_types import BOOL, INT64, resized

_ENDLESS = 2**63 - 1
Body = Callable[[list[Symbol]], list[Symbol]]


def _common_shape(a: Any, b: Any) -> Any:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(m if m == n else None for m, n in zip(a, b, strict=True))


@imports("If")
def _import_if(g: NetBuilder, condition: Symbol, *, then_branch: Any, else_branch: Any) -> list[Symbol]:
    inline = g.inline
    if condition.constant is not None:
        return inline(then_branch if condition.constant.item() else else_branch, [])
    branches = []
    for graph in (then_branch, else_branch):
        with g.apart() as steps:
            branches.append((steps, inline(graph, [])))
    captured = list(dict.fromkeys(x for branch in branches for x in free_symbols(*branch)))
    then_net, else_net = (g.net(steps, captured, outputs) for steps, outputs in branches)
    results = g.ops("Branch", [condition, *captured], len(then_branch.output), then_net=then_net, else_net=else_net)
    for y, a, b in zip(results, *(outputs for _, outputs in branches), strict=True):
        require(a.dtype == b.dtype, f"its branches give {a.dtype} and {b.dtype}")
        y.dtype = a.dtype
        y.shape = _common_shape(a.shape, b.shape)
    return results


@exports("Branch")
def _export_if(g: GraphBuilder, op: Any, condition: Symbol, *xs: Symbol) -> list[Symbol]:
    if not op.n_outputs:  # which no node may have
        return []
    then_branch, else_branch = (g.graph(net, {}, dict(zip(net.external_input, xs, strict=True))) for net in op.subnets)
    return g.nodes("If", [condition], op.n_outputs, then_branch=then_branch, else_branch=else_branch)


def _body(g: NetBuilder, body: Body, first: Sequence[Symbol]) -> tuple[list[Step], list[Symbol], list[Symbol]]:
    """Its steps, inputs and outputs. Of a carried tensor's shape it assumes only what each iteration keeps."""
    shapes = [x.shape for x in first]
    while True:
        inputs = [Symbol(g.new_name(f"{g.place}/iteration"), (), INT64)]
        inputs += [Symbol(g.new_name(x.name), shape, x.dtype) for x, shape in zip(first, shapes, strict=True)]
        with g.apart() as steps:
            outputs = body(inputs)
        require(len(outputs) >= len(first), f"its body must give at least {len(first)} outputs; got {len(outputs)}")
        kept = [_common_shape(shape, y.shape) for shape, y in zip(shapes, outputs, strict=False)]
        if kept == shapes:
            return steps, inputs, outputs
        shapes = kept


def _without_rows(rows: Sequence[Symbol]) -> NetDef:
    """The net for the stacked outputs of no iterations. A size that is not known is 0."""
    fills = [
        make_op("ConstantFill", [], [str(i)], shape=[0, *(n or 0 for n in y.shape or ())], dtype=data_type_of(y.dtype))
        for i, y in enumerate(rows)
    ]
    return NetDef(op=fills, external_output=[fill.output[0] for fill in fills])


def _loop(g: NetBuilder, trip_count: Symbol, first: Sequence[Symbol], body: Body) -> list[Symbol]:
    """`first` has the condition, and then what is carried."""
    steps, inputs, outputs = _body(g, body, first)
    captured = [x for x in free_symbols(steps, outputs) if x not in inputs]
    rows = outputs[len(first) :]
    arguments = {"body": g.net(steps, inputs + captured, outputs), "empty": _without_rows(rows) if rows else None}
    results = g.ops("Loop", [trip_count, *first, *captured], len(outputs) - 1, carried=len(first) - 1, **arguments)
    shapes = [x.shape for x in inputs[2:]] + [None if y.shape is None else (None, *y.shape) for y in rows]
    for y, inner, shape in zip(results, outputs[1:], shapes, strict=True):
        y.dtype = inner.dtype
        y.shape = shape
    return results


@imports("Loop")
def _import_loop(g: NetBuilder, count: Symbol | None, condition: Any = None, *first: Symbol, body: Any) -> list[Symbol]:
    inline = g.inline

    def iteration(inputs: list[Symbol]) -> list[Symbol]:
        """Without a first condition, the body's is ignored."""
        going_on, *results = inline(body, inputs)
        return [going_on if condition else inputs[1], *results]

    return _loop(g, count or g.constant(_ENDLESS, INT64), [condition or g.constant(True), *first], iteration)


@exports("Loop")
def _export_loop(g: GraphBuilder, op: Any, count: Symbol, condition: Symbol, *xs: Symbol) -> list[Symbol]:
    """The body may change the sizes of what it carries, so it is given only the ranks."""
    if not op.n_outputs:
        return []
    first = xs[: op.carried]
    own = [Symbol("", (), INT64), Symbol("", (), BOOL), *(Symbol("", (None,) * x.ndim, x.dtype) for x in first)]
    names = op.body.external_input
    outer = dict(zip(names[len(own) :], xs[op.carried :], strict=True))
    body = g.graph(op.body, dict(zip(names, own, strict=False)), outer)
    return g.nodes(
        "Loop", [g.reshape(g.cast(count, INT64), ()), g.reshape(condition, ()), *first], op.n_outputs, body=body
    )


def _row(g: NetBuilder, x: Symbol, axis: int, index: Symbol) -> Symbol:
    y = g.op("Gather", x, index, axis=axis, dense_gradient=1)
    y.dtype = x.dtype
    y.shape = None if x.shape is None else resized(x.shape, resolve_axis(axis, x.ndim))
    return y


def _arranged(g: NetBuilder, rows: Symbol, axis: int, backwards: int) -> Symbol:
    y = g.sliced(rows, 0, -1, -_ENDLESS, -1) if backwards else rows
    shape = rows.shape
    if axis:
        order = list(range(1, rows.ndim))
        order.insert(resolve_axis(axis, rows.ndim), 0)
        y = g.transpose(y, order)
        shape = tuple(shape[i] for i in order)
    y.dtype = rows.dtype
    y.shape = shape
    return y


@imports("Scan")
def _import_scan(
    g: NetBuilder,
    *inputs: Symbol,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Symbol]:
    """As a loop whose body first takes its row of each sequence."""
    require(g.opset > 8, "the form with a batch axis, of opset 8, is not supported")
    require(0 < num_scan_inputs <= len(inputs), f"num_scan_inputs must be from 1 to {len(inputs)}")
    inline = g.inline
    states = inputs[:-num_scan_inputs]
    sequences = list(zip(inputs[-num_scan_inputs:], scan_input_axes or [0] * num_scan_inputs, strict=True))
    directions = scan_input_directions or [0] * num_scan_inputs

    def iteration(given: list[Symbol]) -> list[Symbol]:
        number, condition, *carried = given
        indices = number, g.op("Sub", g.constant(-1, INT64), number)
        rows = [_row(g, x, axis, indices[bool(back)]) for (x, axis), back in zip(sequences, directions, strict=True)]
        return [condition, *inline(body, [*carried, *rows])]

    longest = reduce(partial(g.op, "Max"), [g.op("Shape", x, axes=[axis]) for x, axis in sequences])
    results = _loop(g, longest, [g.constant(True), *states], iteration)
    stacked = results[len(states) :]
    settings = zip(scan_output_axes or [0] * len(stacked), scan_output_directions or [0] * len(stacked), strict=True)
    return [*results[: len(states)], *(_arranged(g, y, *pair) for y, pair in zip(stacked, settings, strict=True))]
