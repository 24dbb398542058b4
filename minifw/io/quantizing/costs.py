"""What each layer costs: how far the outputs move if it alone is int8.

A net for each layer would take long to compile. So one float net imitates them all, with a switch on each rounding.
"""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from minifw.io.mobile_exporter import make_op
from minifw.io.quantizing.calibrating import Calibration
from minifw.io.quantizing.dataflow import Dataflow
from minifw.io.quantizing.examples import Batch
from minifw.io.quantizing.movement import movements, worst_error
from minifw.io.quantizing.placing import Placement
from minifw.io.quantizing.ranges import Code
from minifw.io.quantizing.rewriting import add_code
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.tensor_types import FLOAT32, Array

_MULTIPLY_ADDS = 5e11
"""For all the trials together, which is some seconds' work."""
_MOST_EXAMPLES = 32


def _rounding(flow: Dataflow, x: str, code: Code, switch: str, y: str) -> list[OperatorDef]:
    """y = x + switch * (rounded x - x)."""
    numbers = add_code(flow, x, code)
    integers, rounded, change, switched = (flow.new_name(f"{x}/trial") for _ in range(4))
    return [
        make_op("QuantizeLinear", [x, *numbers], [integers], by_reciprocal=1),
        make_op("DequantizeLinear", [integers, *numbers], [rounded]),
        make_op("Sub", [rounded, x], [change]),
        make_op("Mul", [change, switch], [switched]),
        make_op("Add", [x, switched], [y]),
    ]


class _Controls(NamedTuple):
    """The blobs that make one layer int8. No other shares them."""

    switch: str
    w: str
    b: str


def _with_controls(
    flow: Dataflow, placement: Placement, codes: Mapping[str, Code]
) -> tuple[Dataflow, dict[str, _Controls]]:
    """A layer's switch rounds its input, and its result unless that is another layer's input."""
    flow = flow.copy()
    layers = {layer.y: layer for layer in placement.layers}
    controls = {
        layer.name: _Controls(*(flow.add_weight("control", x) for x in (np.zeros((), FLOAT32), layer.w, layer.b)))
        for layer in placement.layers
    }
    read = {layer.x for layer in layers.values()}
    ends = {placement.activated(y): layer for y, layer in layers.items()}
    ops = []
    for op in flow.ops:
        y = op.output[0]
        if layer := layers.get(y):
            switch, w, b = controls[layer.name]
            op.input[:] = [flow.new_name(layer.x), w, b]
            ops += _rounding(flow, layer.x, codes[layer.x], switch, op.input[0])
        ops.append(op)
        if y in ends and y in placement.stored and y not in read:
            op.output[0] = flow.new_name(y)
            ops += _rounding(flow, op.output[0], codes[y], controls[ends[y].name].switch, y)
    flow.ops = ops
    return flow, controls


def layer_costs(
    flow: Dataflow, placement: Placement, calibration: Calibration, examples: Iterable[Batch]
) -> tuple[dict[str, float], int]:
    """Also on how many of the examples they were measured."""
    layers = placement.layers
    work = len(layers) * sum(map(calibration.multiply_adds, layers))
    count = int(np.clip(_MULTIPLY_ADDS // work, 1, _MOST_EXAMPLES))
    trials = [example.copied() for example in islice(examples, count)]
    codes = calibration.codes(placement)
    switched, controls = _with_controls(flow, placement, codes)
    model = switched.model(flow.outputs)
    ws = model.load_weights()
    net = ws.prepare(model.predict_net)

    def run(changes: Mapping[str, Array]) -> list[list[Any]]:
        outputs = []
        for name, x in changes.items():
            ws.feed(name, x)
        for example in trials:
            for name, x in example.inputs.items():
                ws.feed(name, x)
            net.run()
            outputs.append([ws.fetch(name) for name in flow.outputs])
        for name in changes:
            ws.feed(name, switched.weights[name])
        return outputs

    expected = run({})
    costs = {}
    for layer in layers:
        code = codes[layer.x]
        settings = np.ones((), FLOAT32), *calibration.filters(layer, code).real(code.scale)
        outputs = run(dict(zip(controls[layer.name], settings, strict=True)))
        costs[layer.name] = worst_error(movements(flow.outputs, zip(outputs, expected, strict=True)))
    return costs, len(trials)
