"""Finding a model's products with constant weights, each as one Conv or FC with what follows folded into it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from minifw.core.reference import UniqueNames
from minifw.io.mobile_exporter import make_op
from minifw.io.quantizing.dataflow import Dataflow
from minifw.io.quantizing.folding import factor_and_term
from minifw.ops.math.matmul import FC, BatchMatMul, as_matrix
from minifw.ops.schema import instantiate
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.nets import free_blobs, leading_to, with_nested
from minifw.runtime.graph import Call
from minifw.system.locks import cached_property
from minifw.tensor_types import FLOAT32, Array, TensorType, resized
from minifw.workspace.model import Model
from minifw.workspace.predictor import Predictor

_CONVOLUTIONS = ("Conv", "Conv1D", "Conv2D", "Conv3D", "DepthwiseConv")
_MATRIX_PRODUCTS = ("FC", "FCTransposed", "MatMul", "BatchMatMul")


def is_product(op: OperatorDef) -> bool:
    return op.type in (*_CONVOLUTIONS, *_MATRIX_PRODUCTS, "ConvTranspose")


@dataclass(eq=False)
class Layer:
    """A Conv or an FC of float32. Its filters lie along the first axis of its weights."""

    name: str
    op: OperatorDef
    w: Array
    b: Array
    """Zeros if it has none."""

    @property
    def x(self) -> str:
        return self.op.input[0]

    @property
    def y(self) -> str:
        return self.op.output[0]

    @cached_property
    def operator(self) -> Any:
        return instantiate(self.op)

    @property
    def is_conv(self) -> bool:
        return self.op.type != "FC"

    @property
    def groups(self) -> int:
        return self.operator.group if self.is_conv else 1

    @property
    def channel_axis(self) -> int:
        """Of the weights, and of a convolution's images."""
        return 1 if self.is_conv and self.operator.order == "NCHW" else self.w.ndim - 1

    @property
    def depth(self) -> int:
        """How many channels each filter reads."""
        return int(self.w.shape[self.channel_axis])

    def channel_sums(self, x: Array) -> Array:
        """Of its input."""
        before = x.shape[: self.channel_axis if self.is_conv else self.operator.axis]
        return x.reshape(prod(before), self.depth * self.groups, -1).sum(axis=2).sum(axis=0, dtype=float)

    def result_size(self, x: Array) -> int:
        return prod(self.operator.output_shape(TensorType(x.shape, x.dtype), TensorType(self.w.shape, FLOAT32)))


def per_filter(numbers: Array, w: Array) -> Array:
    """In a shape that broadcasts to that of w."""
    return numbers.reshape(resized((1,) * w.ndim, 0, len(w)))


def _compute_weights(flow: Dataflow) -> None:
    """Those that the net works out from others, as by a transpose."""
    constants = set(flow.weights)
    for op in flow.ops:
        if constants.issuperset(op.input) and flow.may_rewrite(op) and Call(op, anywhere=True).is_pure:
            constants.update(op.output)
    read = (name for op in flow.ops if is_product(op) for name in op.input[1:])
    wanted = [name for name in dict.fromkeys(read) if name in constants and name not in flow.weights]
    if not wanted:
        return
    net = NetDef(op=leading_to(flow.ops, wanted))
    given = {name: flow.weights[name] for name in free_blobs(net.op)}
    arrays = Predictor.of(Model(NetDef(), net, [], wanted, given)).run([])
    names = {name: flow.add_weight(name, array) for name, array in zip(wanted, arrays, strict=True)}
    for op in filter(is_product, flow.ops):
        op.input[1:] = [names.get(name, name) for name in op.input[1:]]


def _as_dense(operator: Any, w: Array) -> tuple[Array, int] | None:
    """The weights and the axis of an FC that does the same."""
    if isinstance(operator, FC):
        return as_matrix(w, operator.axis_w, not operator.outputs_first), operator.axis
    if operator.trans_a or operator.n_inputs > 2 or w.ndim != 2:
        return None
    w = w if operator.trans_b else w.T
    if isinstance(operator, BatchMatMul):
        return w, -1
    return (w, 1) if operator.axis_a == operator.axis_b == 1 else None


def _folded(flow: Dataflow, layer: Layer, sole_readers: Mapping[str, OperatorDef]) -> Layer:
    """Its operator takes over the output of the last one that is folded in."""
    pixel = resized((1,) * layer.w.ndim, layer.channel_axis, len(layer.w))
    while reader := sole_readers.get(layer.y):
        if not (affine := factor_and_term(reader, flow.weights, layer.operator.order, pixel)):
            break
        factor, term = affine
        w = layer.w * per_filter(factor, layer.w)
        b = layer.b * factor + term
        layer = replace(layer, w=w.astype(FLOAT32), b=b.astype(FLOAT32))
        layer.op.output[0] = reader.output[0]
        flow.ops.remove(reader)
    return layer


def _as_layer(flow: Dataflow, op: OperatorDef, name: str) -> Layer | None:
    """If there is one, a product of matrices becomes an FC."""
    if not flow.may_rewrite(op) or not flow.weights.keys() >= {*op.input[1:]}:
        return None
    operator: Any = instantiate(op)
    w, *bias = (flow.weights[blob] for blob in op.input[1:])
    if op.type in _CONVOLUTIONS:
        if operator.fuse_relu_before_depthwise_conv or not operator.group:
            return None
    elif op.type in _MATRIX_PRODUCTS and (dense := _as_dense(operator, w)):
        w, axis = dense
        op.CopyFrom(make_op("FC", op.input, op.output, axis=axis))
    else:
        return None
    return Layer(name, op, np.ascontiguousarray(w), bias[0] if bias else np.zeros(len(w), FLOAT32))


def _drop_dropout(flow: Dataflow) -> None:
    """That which is switched off, so that bytes pass through it."""
    readers = flow.readers()
    for op in flow.ops:
        if op.type == "Dropout" and len(op.input) == 1 and flow.may_rewrite(op) and not instantiate(op).draws:
            for reader in filter(flow.may_rewrite, readers[op.output[0]]):
                reader.input[:] = [op.input[0] if name == op.output[0] else name for name in reader.input]
    flow.ops = leading_to(flow.ops, flow.outputs)


def find_layers(flow: Dataflow) -> tuple[list[Layer], dict[str, str]]:
    """Also, for each other operator that multiplies by weights, why it cannot be one. It rewrites `flow`."""
    _compute_weights(flow)
    _drop_dropout(flow)
    sole_readers = flow.sole_readers()
    names = UniqueNames()
    layers = []
    reasons = {}
    for op in list(flow.ops):
        if any(is_product(inner) for inner in [*with_nested([op])][1:]):
            reasons[names.claim(op.name)] = f"the layers within {op.type} stay as they are"
        if not is_product(op) or op.input[1] not in flow.weights:
            continue
        name = names.claim(op.name)
        w = flow.weights[op.input[1]]
        if w.dtype != FLOAT32:
            reasons[name] = f"its weights are {w.dtype}, not float32"
        elif w.size and (layer := _as_layer(flow, op, name)):
            layer = _folded(flow, layer, sole_readers) if layer.is_conv else layer
            op.input[1:] = [flow.share_weight(f"{name}/W", layer.w), flow.share_weight(f"{name}/b", layer.b)]
            layers.append(layer)
        else:
            reasons[name] = f"this {op.type} has no int8 form"
    return layers, reasons
