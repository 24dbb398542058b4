"""Operators with wrong or extreme ranks, shapes, types, arguments and indices."""

import typing
from math import prod

import numpy as np

from helpers.fuzz_examples import Made, working_uses
from minifw.ops.nn.window_arguments import MAX_STEP, WindowOperator
from minifw.ops.schema import REGISTRY
from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import OperatorDef

MAX_ELEMENTS = 1 << 18
SIZES = [0, 1, 1, 1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 33, 64, 65, 257, 1000, 4099]
INTEGERS = [
    *[-1, 0, 1, 1, 2, 3] * 3,
    -3,
    -2,
    4,
    5,
    10,
    12,
    13,
    17,
    255,
    4097,
    65535,
    MAX_STEP - 1,
    2**31,
    2**63 - 1,
    -(2**63),
]
FLOATS = [0.0, -0.0, 0.5, -0.5, 0.75, 1.0, -1.0, 1.5, 2.0, 3.0, 100.0, 1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan]
TEXTS = ["", "a", "C", "NHWC", "fixed", "minidb", "float", b"\0", b"\xff"]
ELEMENTS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e4, -1e4]
DTYPES = ["f2", "f2", "f4", "f8", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?", "O"]
HINTS = [int, float, str, tuple[int, ...], tuple[float, ...], tuple[str, ...]]
ENGINES = ["", "DIRECT", "DEPTHWISE", "WINOGRAD", "PLANAR", "CUDNN"]


def random_array(rng, shape, dtype="f4"):
    normal = np.random.default_rng(rng.getrandbits(32)).standard_normal(shape)
    return _retyped(np.asarray(normal if np.dtype(dtype).kind == "f" else abs(normal) * 2), dtype)


def _retyped(x, dtype):
    if dtype == "O" or x.dtype == object:
        return np.full(x.shape, b"text", object)
    return x.astype(dtype)


def _narrowed(x):
    with np.errstate(all="ignore"):
        return x.astype("f4") if x.dtype == "f8" else x


def _value(rng, hint):
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        return [_value(rng, options[0]) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 4, 4, 20]))]
    if options:
        return rng.choice(options) if origin is typing.Literal else _value(rng, rng.choice(options[:-1]))
    return rng.choice({int: INTEGERS, float: FLOATS, bool: [0, 1]}.get(hint, TEXTS))


def _set(op, name, value):
    kept = [argument for argument in op.arg if argument.name != name]
    del op.arg[:]
    op.arg.extend([*kept, make_argument(name, value)])


def _from_schema(rng, kind):
    """Any number of inputs that the operator takes, mostly alike, and the arguments that it needs."""
    operator, op = REGISTRY[kind], OperatorDef(type=kind)
    for blobs, ports, letter in ((op.input, operator.schema.inputs, "x"), (op.output, operator.schema.outputs, "y")):
        count = rng.randint(ports.fewest, max(ports.fewest, len(ports.single)))
        blobs.extend(f"{letter}{i}" for i in range(count + len(ports.repeated) * rng.choice([0, 0, 1, 2, 40])))
    for name, hint in operator.schema.arguments.items():
        if not hasattr(operator, name):
            _set(op, name, _value(rng, hint))
    shape = [rng.randint(1, 4) for _ in range(rng.randrange(5))]
    return op, {name: random_array(rng, shape) for name in op.input}


def _extreme_window(rng, kind):
    """A convolution, a pooling or an Im2Col whose window fits, however far apart its taps are."""
    rank, nhwc, far = rng.choice([1, 2, 2, 2, 3, 5, 14]), rng.random() < 0.5, [5, 64, 1000, 70_000, MAX_STEP]
    axes = []
    for _ in range(rank):
        small = rank > 3 or rng.random() < 0.5
        size, taps = (rng.choice([1, 2, 3][: 2 + (rank < 6)] if small else [1, 3, 3, 7, 12, 40, 300]) for _ in "st")
        stride, dilation, head, tail = (
            rng.choice(far if rng.random() < 0.2 else [least, least + 1]) for least in (1, 1, 0, 0)
        )
        if "Pool" in kind:
            head, tail = min(head, taps - 1), min(tail, taps - 1)
        lacking = max(dilation * (taps - 1) + 1 - size - head - tail, 0)
        if "Transpose" not in kind:
            head, tail = head + lacking // 2, tail + lacking - lacking // 2
            stride = max(stride, (head + tail) // rng.choice([1, 3, 40]))
        axes.append((size, taps, stride, dilation, head, tail))
    sizes, kernel, strides, dilations, heads, tails = zip(*axes, strict=True)
    batch, group, depth, filters = (rng.choice([1, 1, 1, 2, 17, rng.randint(2, 40), n]) for n in (9, 1025, 67, 130))
    depth = 1 if "Depthwise" in kind else depth
    shapes = {"X": (batch, group * depth, sizes)}
    if "Conv" in kind:
        shapes["W"] = (group * depth, filters, kernel) if "Transpose" in kind else (group * filters, depth, kernel)
    if any(n * c * prod(sides) > MAX_ELEMENTS for n, c, sides in shapes.values()):
        return _extreme_window(rng, kind)
    op = OperatorDef(type=kind, input=shapes, output=["Y"], engine=rng.choice(ENGINES))
    arguments = {"kernels": kernel, "strides": strides, "dilations": dilations, "pads": heads + tails, "group": group}
    for name, value in (arguments | {"order": "NHWC" if nhwc else "NCHW"}).items():
        _set(op, name, value)
    dtype = "u1" if kind.startswith("Int8") else rng.choice(["f4"] * 5 + ["f8", "f2", "i1"])
    return op, {x: random_array(rng, (n, *s, c) if nhwc else (n, c, *s), dtype) for x, (n, c, s) in shapes.items()}


def _resized(rng, x, shape):
    if prod(filter(None, shape)) > MAX_ELEMENTS:
        return x
    repeats = x.size and (x.dtype.kind != "f" or x.min() >= 0)  # indices and variances stay valid
    return np.resize(x, shape) if repeats else random_array(rng, shape, x.dtype)


def damage_shapes(rng, inputs):
    """One input, all that have its shape, or one size wherever it occurs."""
    x = inputs[name := rng.choice(list(inputs))]
    if x.ndim and rng.random() < 0.5:
        old, new = rng.choice(x.shape), rng.choice([rng.choice(SIZES), rng.randint(1, 70)])
        shapes = {key: [new if n == old else n for n in y.shape] for key, y in inputs.items()}
    else:
        shape, axis = list(x.shape), rng.randrange(x.ndim + 1)
        new = rng.choice([[], [1] * rng.choice([1, 12, 30]), [2] * 12, *([rng.choice(SIZES)] for _ in range(4))])
        shape[axis : axis + rng.choice([0, 1, 1, 9])] = new
        alike = [key for key, y in inputs.items() if y.shape == x.shape]
        shapes = dict.fromkeys(rng.choice([[name], alike, alike]), shape[:32])
    inputs.update((key, _resized(rng, inputs[key], shape)) for key, shape in shapes.items())


def damage_types(rng, inputs):
    x, dtype = inputs[name := rng.choice(list(inputs))], rng.choice(DTYPES)
    alike = [key for key, y in inputs.items() if y.dtype == x.dtype]
    inputs.update((key, _retyped(inputs[key], dtype)) for key in rng.choice([[name], alike, alike]))


def damage_elements(rng, inputs):
    """Put NaN, infinity or logits of 1e4 in an input, or indices that may be out of range."""
    x = np.array(inputs[name := rng.choice(list(inputs))])
    for _ in range(rng.choice([1, 2, 20]) if x.size and x.dtype != object else 0):
        np.put(
            x,
            rng.randrange(x.size),
            np.array(rng.choice(ELEMENTS if x.dtype.kind == "f" else INTEGERS)).astype(x.dtype),
        )
    inputs[name] = x


def damage_argument(rng, op):
    arguments = REGISTRY[op.type].schema.arguments
    name = rng.choice([*arguments, *(argument.name for argument in op.arg if argument.name in arguments)])
    any_type = arguments[name] is typing.Any or rng.random() < 0.1
    _set(op, name, _value(rng, rng.choice(HINTS) if any_type else arguments[name]))


def damage(rng, op, inputs):
    """Make one change, in place."""
    fault = rng.random()
    if fault < 0.35 and REGISTRY[op.type].schema.arguments:
        damage_argument(rng, op)
    elif fault > 0.92 or not inputs:
        blobs = rng.choice([op.input, op.output])
        blobs[:] = rng.choice([blobs[:-1], blobs[::-1], [*blobs[:-1], *op.input[:1]], [*blobs, "extra"]])
        inputs["extra"] = rng.choice([np.ones(2, "f4"), np.array([2, 1]), np.array(1, "i4")])
    else:
        rng.choice([damage_shapes, damage_shapes, damage_types, damage_elements])(rng, inputs)


def draw(rng, kind, damaged=True):
    """An operator of that type and its inputs: one that works or might, after a few changes."""
    operator = REGISTRY[kind]
    working = working_uses(kind)
    slides = issubclass(operator, WindowOperator) and operator.traits.inputs in ("X", "X W b?") and "Pad" not in kind
    if extreme := slides and damaged and rng.random() < 0.6:
        op, inputs = _extreme_window(rng, kind)
    elif working and (rng.random() < 0.9 or not damaged):
        op, inputs = rng.choice(working)
        op, inputs = OperatorDef.FromString(op.SerializeToString()), dict(inputs)
        op.type = kind
        if rng.random() < 0.7:  # the examples are float64, for which there are fewer kernels
            inputs = {name: x if type(x) is Made else _narrowed(x) for name, x in inputs.items()}
    else:
        op, inputs = _from_schema(rng, kind)
    with np.errstate(all="ignore"):
        for _ in range(rng.choice([0, 0, 1] if extreme else [0, 1, 1, 1, 1, 2, 2, 2, 3, 3]) * damaged):
            damage(rng, op, inputs)
    return op, inputs
