"""From a trained model to a `ModelHelper` that trains it further, and back."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from math import prod, sqrt
from typing import TYPE_CHECKING, Any

from minifw.core import BlobReference, Net
from minifw.core.scope import CurrentDeviceScope
from minifw.io.loading import open_model, require_weights
from minifw.io.mobile_exporter import add_tensor, assemble, fetch_all, make_op
from minifw.io.parameters import find_parameters, statistics, warn_of_folded_batch_norm
from minifw.modeling.initializers import ExternalInitializer, ParameterTags
from minifw.modeling.model_helper import ModelHelper
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.ops.schema import instantiate
from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.declarations import (
    InputShapes,
    as_dims,
    declare_constants,
    declare_interface,
    declared_interface,
)
from minifw.proto.nets import leading_to
from minifw.refusals import listed, suggest
from minifw.tensor_types import FLOAT32, Array, Shape, TensorType, resized
from minifw.workspace.current import current
from minifw.workspace.model import Model, declared_inputs, needed_blobs
from minifw.workspace.workspace import Workspace, as_net

if TYPE_CHECKING:
    import onnx

_HEADS = {"FC": 0, "FCTransposed": 1, "Conv": 0, "BatchMatMul": 1}
"""The layers that can be a head, and the axis of their weight that counts the classes, unless it is transposed."""


def _with_arguments(op: OperatorDef, **arguments: Any) -> OperatorDef:
    """A copy. An argument that is None is left out."""
    changed = OperatorDef()
    changed.CopyFrom(op)
    changed.ClearField("arg")
    changed.arg.extend(argument for argument in op.arg if argument.name not in arguments)
    changed.arg.extend(make_argument(name, value) for name, value in arguments.items() if value is not None)
    return changed


def _for_inference(ops: Sequence[OperatorDef], weights: Collection[str]) -> Iterator[OperatorDef]:
    """Batch norm and dropout in their test modes. Statistics that were copied to be updated are read where they lie."""
    originals = {op.output[0]: op.input[0] for op in ops if op.type == "Copy" and op.input[0] in weights}
    for op in ops:
        if op.type == "SpatialBN":
            op = _with_arguments(op, is_test=1, biased_variance=None)
            op.input[3:] = [originals.get(name, name) for name in statistics(op)]
            del op.output[1:]
        elif op.type == "Dropout" and len(op.input) == 1:
            op = _with_arguments(op, is_test=1)
        yield op


def _for_training(op: OperatorDef, moving: Collection[str]) -> OperatorDef:
    """`moving` has the statistics that are not frozen."""
    if op.type == "SpatialBN" and all(name in moving for name in statistics(op)):
        op = _with_arguments(op, is_test=0)
        op.output.extend([*statistics(op), f"{op.output[0]}/batch_mean", f"{op.output[0]}/batch_inv_std"])
    elif op.type == "Dropout" and len(op.input) == 1:
        op = _with_arguments(op, is_test=0)
        op.output.extend([f"{op.output[0]}/mask"][len(op.output) - 1 :])
    return op


def _stopping_gradients(ops: Sequence[OperatorDef], trained: Collection[str]) -> Iterator[OperatorDef]:
    """With no gradient into what follows from no trained parameter, such as frozen layers, masks and shapes."""
    live = set(trained)
    unstopped = set[str]()
    for op in ops:
        operator = instantiate(op)
        if not live.isdisjoint(op.input):
            settings = operator.traits.shape_inputs.split()
            for name, port in zip(op.input, operator.input_ports, strict=True):
                if name in unstopped and port not in settings:
                    unstopped.remove(name)
                    yield make_op("StopGradient", [name], [name])
            op = _with_arguments(op, no_gradient_to_input=1) if op.type == "Conv" and op.input[0] not in live else op
        yield op
        sizes = operator.traits.constant_outputs.split()
        ports = zip(op.output, operator.output_ports, strict=True)
        following = {name for name, port in ports if port not in sizes and not live.isdisjoint(op.input)}
        live = live.difference(op.output) | following
        unstopped = unstopped.union(op.output) - following


def _head_shapes(net: NetDef, weights: Mapping[str, Array], classes: int) -> dict[str, Shape]:
    """The new shapes of the weight and the bias of the last layer before the first output."""
    if not isinstance(classes, int) or classes < 1:
        raise ValueError(f"classes must be a positive integer; got {classes!r}")
    path = leading_to(net.op, net.external_output[:1])
    layers = [op for op in path if op.type in _HEADS and op.input[1] in weights]
    if not layers:
        raise ValueError(f"no layer with stored weights leads to {net.external_output[0]!r}, so it has no head")
    head = layers[-1]
    w, *bias = (name for name in head.input[1:] if name in weights)
    if shared := [name for op in net.op if op != head for name in op.input if name in (w, *bias)]:
        raise ValueError(f"the head's {shared[0]!r} is shared with another layer, so it cannot be replaced")
    if weights[w].dtype != FLOAT32:
        raise ValueError(f"a new head is float32, but {w!r} is {weights[w].dtype}; export the model in float32")
    axis = 0 if getattr(instantiate(head), "trans_b", False) else _HEADS[head.type]
    return {w: resized(weights[w].shape, axis, classes)} | dict.fromkeys(bias, (classes,))


def _matching(patterns: str | Iterable[str], names: Collection[str]) -> set[str]:
    found = set[str]()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matches := [name for name in names if name == pattern or fnmatchcase(name, pattern)]):
            raise ValueError(f"frozen={pattern!r} matches none of {listed(names)}{suggest(pattern, names)}")
        found.update(matches)
    return found


def _net(name: str, ops: Iterable[OperatorDef]) -> NetDef:
    """On the device of the open scope, as operators are that a `Net` adds."""
    net = NetDef(name=name, op=ops)
    if option := CurrentDeviceScope():
        for op in net.op:
            op.device_option.CopyFrom(option)
    return net


class TrainableModel(ModelHelper):
    """Its net is the model's forward pass in training mode. Add a loss, the gradients and an optimizer to it."""

    def __init__(self, predict_net: NetDef, net: NetDef, init_net: NetDef) -> None:
        super().__init__(net.name)
        self._predict_net = predict_net
        self.net = Net(net, inplace=True)
        self.param_init_net = Net(init_net, inplace=True)
        self.inputs = [BlobReference(name, self.net) for name in declared_inputs(predict_net)]
        self.outputs = [BlobReference(name, self.net) for name in predict_net.external_output]
        last = leading_to(predict_net.op, self.outputs[:1])[-1:]
        before_softmax = [op.input[0] for op in last if op.type in ("Softmax", "LogSoftmax")]
        self.scores = BlobReference([*before_softmax, *self.outputs][0], self.net)
        """What a loss takes: the first output, or what went into a softmax that gives it."""

    def inference_nets(self, workspace: Workspace | None = None) -> tuple[NetDef, NetDef]:
        """An init net with the weights that a workspace, by default the current one, now has, and a predict net."""
        inputs = declared_inputs(self._predict_net)
        names = [name for name in needed_blobs(self._predict_net) if name not in inputs]
        return assemble(self._predict_net, fetch_all(workspace or current.ws, names), inputs)

    def to_onnx(self, input_shapes: InputShapes | None = None, workspace: Workspace | None = None) -> "onnx.ModelProto":
        """`inference_nets` as an ONNX model. By default its inputs have the shapes that the model stated."""
        from minifw.io.onnx import to_onnx

        types = declared_inputs(self._predict_net)
        shapes: dict[str, Any] = {name: as_dims(x.shape) for name, x in types.items() if x}
        shapes |= {name: x.shape for name, x in declared_interface(self._predict_net).items() if name in shapes}
        return to_onnx(*self.inference_nets(workspace), {**shapes, **(input_shapes or {})})


def _predict_net(model: Model, weights: Collection[str]) -> NetDef:
    net = as_net(model.predict_net)
    ops = leading_to([*_for_inference(model.predict_net.op, weights)], model.outputs)
    net.ClearField("op")
    net.op.extend(ops)
    net.external_output[:] = model.outputs
    return assemble(net, {}, {name: model.input_types.get(name) for name in model.inputs})[1]


def _init_net(name: str, weights: Mapping[str, Array], head: Mapping[str, Shape], classes: int | None) -> NetDef:
    """A new head starts as PyTorch's layers do."""
    net = NetDef()
    for blob, x in weights.items():
        if blob not in head:
            add_tensor(net, blob, x)
    if head and classes:
        bound = sqrt(classes / max(map(prod, head.values())))
        net.op.extend(make_op("UniformFill", [], [blob], shape=x, min=-bound, max=bound) for blob, x in head.items())
    return _net(f"{name}_init", net.op)


def trainable(
    *model: Any, classes: int | None = None, frozen: str | Iterable[str] = (), input_shapes: InputShapes | None = None
) -> TrainableModel:
    """A model for further training, from whatever `minifw.load` takes, with its batch norm and dropout switched on.

    With `classes`, its last layer starts afresh with so many outputs. `frozen` has patterns such as "layer1.*" for the
    weights to leave as they are, which a new head never is. A batch norm whose scale or statistics are frozen stays in
    its test mode.
    """
    opened = open_model(*model, input_shapes=input_shapes)
    require_weights(opened)
    weights = fetch_all(opened.load_weights(), [name for name in opened.needs if name not in opened.inputs])
    if quantised := [name for name, x in weights.items() if isinstance(x, Int8Tensor)]:
        raise ValueError(f"{opened.label} cannot be trained, since it has Int8 weights: {listed(quantised)}")
    predict_net = _predict_net(opened, weights)
    head = {} if classes is None else _head_shapes(predict_net, weights, classes)
    shapes = {name: x.shape for name, x in weights.items()} | head
    parameters = [*dict.fromkeys([*find_parameters(predict_net, weights), *head])]
    running = {name: op.input[1] for op in predict_net.op for name in statistics(op) if name in weights}
    fixed = _matching(frozen, [*parameters, *running]) - head.keys()
    trained = [name for name in parameters if name not in fixed]
    moving = [name for name, scale in running.items() if fixed.isdisjoint([name, scale])]
    warn_of_folded_batch_norm(predict_net, trained, opened.label)
    if head:
        declare_constants(predict_net, {name: TensorType(shapes[name], x.dtype) for name, x in weights.items()})
        stated = declared_interface(predict_net).values()
        declare_interface(predict_net, [x if x.name in opened.inputs else x._replace(shape=None) for x in stated])

    name = f"{predict_net.name or 'model'}_training"
    net = _net(name, _stopping_gradients([_for_training(op, moving) for op in predict_net.op], trained))
    net.external_input.extend(predict_net.external_input)
    net.arg.extend(predict_net.arg)
    helper = TrainableModel(predict_net, net, _init_net(name, weights, head, classes))
    tags = {blob: ParameterTags.WEIGHT if len(shapes[blob]) > 1 else ParameterTags.BIAS for blob in trained}
    for blob, tag in (tags | dict.fromkeys(moving, ParameterTags.COMPUTED_PARAM)).items():
        helper.create_param(BlobReference(blob), shapes[blob], ExternalInitializer(), tag)
    return helper
