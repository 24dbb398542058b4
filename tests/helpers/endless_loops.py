"""Small models whose loops never end, or would take days."""

from unittest import mock

from minifw import core
from minifw.modeling.recurrent import recurrent_net
from minifw.proto.caffe2_pb2 import NetDef
from minifw.system import time_limit

make = core.CreateOperator
INT64 = core.DataType.INT64
BOOL = core.DataType.BOOL


def with_short_loops(work, *arguments):
    """For damaged models, whose loops may have lost their ends."""
    with mock.patch.object(time_limit, "MAX_LOOP_SECONDS", 0.3):
        return time_limit.TimeLimit("in a test").run(work, *arguments)


def net_of(*ops, inputs=(), outputs=()):
    return NetDef(name="net", op=ops, external_input=inputs, external_output=outputs)


def fill(name, shape=(), value=1.0, **arguments):
    return make("ConstantFill", [], name, shape=list(shape), value=value, **arguments)


YES = fill("yes", value=1, dtype=BOOL)


def while_loop(*body):
    return [YES, make("While", ["yes"], [], loop_net=net_of(*body))]


def counted_loop(count, *body):
    """The body takes w and gives w."""
    net = net_of(*body, inputs=["i", "yes", "w"], outputs=["yes", "w"])
    return [YES, fill("n", value=count, dtype=INT64), make("Loop", ["n", "yes", "w"], "w", body=net, carried=1)]


def in_scope(*ops):
    inner = make("Do", ["w", "scope"], ["w", "scope"], net=net_of(*ops), inner_blobs=["w"], outer_blobs_idx=[0])
    return [make("CreateScope", [], "scope"), inner]


def recurrence(steps, depth=1):
    """From w to w, with as many recurrences within each other. Its sequences follow from w's shape alone."""
    step = core.Net("step")
    step.Add(["old", "row"], "w")
    step.Proto().op.extend(recurrence(steps, depth - 1) if depth > 1 else [])
    step.Tanh("w", "new")
    net = core.Net("net")
    net.Cast(net.Shape("w", "shape"), "sizes", to=core.DataType.FLOAT)
    net.Reshape(net.ReduceMax("sizes", "size"), ["one", "old_shape"], shape=[1, 1, 1])
    net.Tile("one", "rows", tiles=steps, axis=0)
    _, last = recurrent_net(net, step, [("row", "rows")], [("old", "one")], {"old": "new"})
    net.Mul(["w", last], "w")
    return list(net.Proto().op)


def lstm(steps):
    """On an empty batch, so that no limit on memory applies."""
    shapes = {"X": (steps, 0, 1), "W": (1, 4, 1), "R": (1, 4, 1)}
    return [*(fill(name, shape) for name, shape in shapes.items()), make("LSTM", list(shapes), "Y")]


NEGATE = make("Negative", "w", "w")
CAFFE2 = {
    "While": lambda: while_loop(NEGATE),
    "While in Do in If": lambda: [YES, make("If", ["yes"], [], then_net=net_of(*in_scope(*while_loop(NEGATE))))],
    "While that draws": lambda: while_loop(make("UniformFill", "w", "w")),
    "Loop": lambda: counted_loop(2**62, NEGATE),
    "short Loops in each other": lambda: counted_loop(999, *counted_loop(999, *counted_loop(999, NEGATE))),
    "RecurrentNetwork": lambda: recurrence(1 << 22),
    "short RecurrentNetworks in each other": lambda: recurrence(64, depth=4),
    "LSTM": lambda: lstm(1 << 34),
}
"""Operators that change the blob w, of the shape (1, 1, 1)."""

_HEAD = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
_CONSTANTS = "bool yes = {1}, int64 many = {4611686018427387904}, float[1] w = {2}, int64[1] size = {1}"


def _loop(count="many", first="w", inner="Neg(v{0})", level=0, kind="float"):
    ports = f"(int64 i{level}, bool c{level}, {kind}[1] v{level}) => (bool d{level}, {kind}[1] u{level})"
    nodes = f"d{level} = Identity(c{level})  u{level} = {inner.replace('{0}', str(level))}"
    return f"Loop({count}, yes, {first}) <body = body{level} {ports} {{ {nodes} }}>"


def _loops(depth):
    text = "Neg(v{0})"
    for level in reversed(range(depth)):
        text = _loop(first=f"v{level - 1}" if level else "x", inner=text, level=level)
    return text


_SCAN = "body = step (float[1] s, float[0] row) => (float[1] t) { t = Neg(s) }"
_NO_COUNT = _loop(count='""', first="x")
ONNX = {
    "a huge count": f"y = {_loop(first='x')}",
    "no count": f"y = {_NO_COUNT}",
    "constants alone": f"z = {_loop()}  y = Add(x, z)",
    "a shape from a loop": f"z = {_loop(first='size', inner='Abs(v{0})', kind='int64')}  y = Reshape(x, z)",
    "a result that nothing reads": f"z = {_loop()}  y = Neg(x)",
    "nested": f"y = {_loops(8)}",
    "in a function": "y = local.spin(x, yes, many)",
    "Scan": f"""shape = Constant<value_ints = [17179869184, 0]>()  rows = ConstantOfShape(shape)
        y = Scan(x, rows) <num_scan_inputs = 1, {_SCAN}>""",
    "RNN on constants": """shape = Constant<value_ints = [17179869184, 0, 1]>()  rows = ConstantOfShape(shape)
        r = Constant<value = float[1, 1, 1] {1}>()  all, h = RNN<hidden_size = 1>(rows, r, r)
        total = ReduceSum<keepdims = 0>(h)  y = Add(x, total)""",
}
"""Nodes from x to y."""


def onnx_model(nodes):
    import onnx.parser

    function = f'<domain: "local", opset_import: ["": 18]> spin (x, yes, many) => (y) {{ y = {_loop(first="x")} }}'
    graph = f"g (float[1] x) => (float[1] y) <{_CONSTANTS}> {{ {nodes} }}"
    return onnx.parser.parse_model(f"{_HEAD} {graph} {function if 'local.spin' in nodes else ''}")
