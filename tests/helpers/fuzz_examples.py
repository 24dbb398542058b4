"""For each operator, uses that work, from which damaged ones are made."""

from functools import cache
from unittest import mock

import numpy as np

from helpers import (
    endless_loops,
    everyday_examples,  # noqa: F401, it adds to EXAMPLES
    math_examples,  # noqa: F401, it adds to EXAMPLES
    quantized_examples,  # noqa: F401, it adds to EXAMPLES
    recordings,
    vision_examples,  # noqa: F401, it adds to EXAMPLES
)
from helpers.endless_loops import NEGATE, make, net_of
from helpers.operator_examples import EXAMPLES
from helpers.whole_nets import models
from helpers.whole_nets.builder import Builder
from minifw import core
from minifw.ops.context import Opaque
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.workspace import Int8Tensor, Workspace

TURNS = 6
"""Random nets from which an operator's uses are taken."""


def _count(inputs, outputs):
    """It takes whatever it is given, so that any error is minifw's."""
    for y in filter(None, outputs):
        y.feed(np.float32(len(inputs)))


_PYTHON = core.Net("python")
_PYTHON.Python(_count, _count)(["w"], ["z"])


class Made(np.ndarray):
    """Stands for what no array can, such as a queue. Its `ops` make that as the blob "made". Damage leaves an array."""

    ops = ()

    @classmethod
    def by(cls, *ops):
        marker = np.zeros(()).view(cls)
        marker.ops = ops
        return marker


def workspace_with(op, inputs):
    """An Int8 operator's bytes and biases become Int8 blobs."""
    ws = Workspace()
    for name, x in inputs.items():
        is_int8 = REGISTRY[op.type].traits.int8_inputs and x.dtype in ("u1", "i4")
        ws.feed(name, Int8Tensor(np.asarray(x), 0.05, 120) if is_int8 else np.asarray(x))
        if getattr(x, "ops", ()):
            ws.run(net_of(*x.ops))
            ws.blobs[name].content = ws.blobs["made"].content
    return ws


def _by_hand():
    """Those that the random nets lack. The queue holds a record, has room for another, and is closed, so none waits."""
    w = np.ones(2, "f4")
    queue = Made.by(
        make("CreateBlobsQueue", [], "made", capacity=2),
        endless_loops.fill("record", [2]),
        make("EnqueueBlobs", ["made", "record"], "record"),
        make("CloseBlobsQueue", "made", []),
    )
    stop = make("Not", "c", "c")
    yield make("CloseBlobsQueue", "queue", []), {"queue": queue}
    yield make("EnqueueBlobs", ["queue", "w"], "w"), {"queue": queue, "w": w}
    yield make("SafeEnqueueBlobs", ["queue", "w"], ["w", "status"]), {"queue": queue, "w": w}
    yield make("DequeueBlobs", "queue", "w"), {"queue": queue}
    yield make("SafeDequeueBlobs", "queue", ["w", "status"]), {"queue": queue}
    yield make("CountUp", "counter", "y"), {"counter": Made.by(make("CreateCounter", [], "made"))}
    yield make("If", ["c", "w"], "w", then_net=net_of(NEGATE), else_net=net_of(stop)), {"c": np.array(True), "w": w}
    yield make("While", ["c", "w"], "w", loop_net=net_of(NEGATE, stop)), {"c": np.array(True), "w": w}
    for kind, inputs in {"Python": ["w"], "PythonGradient": ["w", "y", "dy"]}.items():
        yield make(kind, inputs, "z", arg=_PYTHON.Proto().op[0].arg), dict.fromkeys(inputs, w)
    yield endless_loops.in_scope(NEGATE)[1], {"w": w, "scope": w}


@cache
def _from_examples():
    """By operator class, the operators of the examples and the recordings and of their gradients, with inputs."""
    cases = [*EXAMPLES, *(case for name in recordings.operator_files() for case in recordings.load(name))]
    uses = [use for case in cases if "are ignored" not in case.note for use in recordings.steps(case)]
    for case in recordings.load("int8"):  # whose inputs are plain arrays, until `workspace_with` marks them
        kept = [argument for argument in case.op.arg if not argument.name.startswith("Y_")]
        uses.append((OperatorDef(type=case.op.type, input=case.op.input, output=case.op.output, arg=kept), case.inputs))
    steps = {}
    for op, inputs in [*uses, *_by_hand()]:
        steps.setdefault(REGISTRY[op.type], []).append((op, inputs))
    return steps


def _as_input(b, name):
    if not isinstance(x := b.value(name), Opaque):
        return np.array(x)
    maker = OperatorDef()
    maker.CopyFrom(next(op for op in b.net.Proto().op if name in op.output))
    maker.output[:] = ["made"]
    return Made.by(maker)


@cache
def _from_nets(kind):
    """Their files are in the current folder."""
    uses = []

    def follow(b, op, original=Builder.follow):
        if op.type == kind:
            uses.append((op, {name: _as_input(b, name) for name in op.input}))
        original(b, op)

    featured = kind if kind in models.KINDS else kind.removesuffix("Gradient")
    first = models.KINDS.index(featured) if featured in models.KINDS else None
    with mock.patch.object(Builder, "follow", follow):
        for seed in () if first is None else range(first, TURNS * len(models.KINDS), len(models.KINDS)):
            if models.place_of(seed) != "gpu" and not models.beginning_of(seed):
                models.build(seed, ".")
    return uses


def working_uses(kind):
    """Pairs of an operator and its inputs. They may be those of an operator from which this one is derived."""
    own, *inherited = map(_from_examples().get, REGISTRY[kind].__mro__)
    return own or _from_nets(kind) or next(filter(None, inherited), [])
