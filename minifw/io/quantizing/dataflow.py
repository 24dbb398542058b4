"""A model as operators that each write new blobs, with its weights as arrays, so that it can be rewritten."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from hashlib import sha256
from typing import Any

import numpy as np

from minifw.core.reference import UniqueNames
from minifw.io.mobile_exporter import fetch_all, make_op
from minifw.ops.control.branches import Branch
from minifw.ops.control.loops import Loop
from minifw.ops.schema import instantiate
from minifw.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from minifw.proto.declarations import (
    declare_constants,
    declare_parameters,
    declared_constants,
    declared_parameters,
)
from minifw.proto.nets import leading_to, touched_blobs, with_nested
from minifw.refusals import listed
from minifw.tensor_types import Array, Shape, TensorType
from minifw.workspace.model import Model, needed_blobs, on_device


def _depends_on_names(op: OperatorDef) -> bool:
    """It must overwrite an input, or finds blobs by other means than their places among its inputs."""
    operator = instantiate(op)
    if isinstance(operator, Branch | Loop):
        return False
    overwriting = {rule.partition("=")[2] for rule in operator.traits.in_place.split()}
    must_overwrite = not overwriting.isdisjoint(operator.output_ports)
    return must_overwrite or operator.traits.effect or bool(operator.subnets)


class Dataflow:
    """A blob that is written several times keeps its name for the last value, and gets new ones for the others."""

    def __init__(self, model: Model) -> None:
        net = on_device(model.predict_net, DeviceOption())
        self.inputs = model.inputs
        self.weights = fetch_all(model.load_weights(), [name for name in model.needs if name not in model.inputs])
        if others := [name for name, x in self.weights.items() if not isinstance(x, np.ndarray)]:
            raise ValueError(f"only a model whose weights are tensors can be quantised; {listed(others)} is not one")
        self.ops = list(net.op)
        self._heading = NetDef(name=net.name, arg=net.arg)
        self._taken = {*model.needs, *touched_blobs(with_nested(self.ops))}
        self._names = UniqueNames()
        self._shared: dict[tuple[Shape, str, bytes], str] = {}
        writes = Counter([*model.needs, *(name for op in self.ops for name in op.output)])
        pinned = touched_blobs(with_nested(filter(_depends_on_names, self.ops)))
        self._changing = {name for name in pinned if writes[name] > 1}
        last_names = self._rename(model.needs)
        self.outputs = [last_names.get(name, name) for name in model.outputs]
        """Under new names if they overwrite inputs."""
        self._public_outputs = model.outputs

    def _rename(self, given: Sequence[str]) -> dict[str, str]:
        writes_left = Counter(name for op in self.ops for name in op.output)
        current: dict[str, str] = {}
        for op in self.ops:
            op.name = op.output[0] if op.output else ""  # what the user knows it by
            op.input[:] = [current.get(name, name) for name in op.input]
            for name in op.output:
                writes_left[name] -= 1
                is_stale = writes_left[name] or name in given
                current[name] = self.new_name(name) if is_stale and name not in self._changing else name
            op.output[:] = [current[name] for name in op.output]
        return current

    def new_name(self, wish: str) -> str:
        name = self._names.free(wish, self._taken.__contains__)
        self._taken.add(name)
        return name

    def add_weight(self, wish: str, array: Array) -> str:
        name = self.new_name(wish)
        self.weights[name] = array
        return name

    def share_weight(self, wish: str, array: Array) -> str:
        """One blob for all that are equal, so that layers which shared their weights still do."""
        key = array.shape, array.dtype.str, sha256(array.tobytes()).digest()
        if key not in self._shared:
            self._shared[key] = self.add_weight(wish, array)
        return self._shared[key]

    def may_rewrite(self, op: OperatorDef) -> bool:
        """Whether each of its blobs has only one value, and may go by another name."""
        return self._changing.isdisjoint([*op.input, *op.output]) and not _depends_on_names(op)

    def readers(self) -> Mapping[str, list[OperatorDef]]:
        """Of each blob."""
        readers = defaultdict(list)
        for op in self.ops:
            for name in dict.fromkeys(op.input):
                readers[name].append(op)
        return readers

    def sole_readers(self) -> dict[str, OperatorDef]:
        """For the blobs that nothing needs but one operator, as its first input."""
        return {
            name: op
            for name, (op, *others) in self.readers().items()
            if not others and name not in self.outputs and name == op.input[0] and self.may_rewrite(op)
        }

    def copy(self) -> "Dataflow":
        """It shares the arrays."""
        shared: dict[int, Any] = {id(array): array for array in self.weights.values()}
        return deepcopy(self, shared)

    def net(self, outputs: Iterable[str]) -> NetDef:
        """Of the operators that lead to these blobs, with what the model declared."""
        net = NetDef(name=self._heading.name, arg=self._heading.arg, external_output=outputs)
        net.op.extend(leading_to(self.ops, net.external_output))
        for op in net.op:
            op.ClearField("name")
        net.external_input.extend([*self.inputs, *self.weights])
        weights = [name for name in needed_blobs(net) if name not in self.inputs]
        net.external_input[:] = [*self.inputs, *weights]
        if declared_constants(net):
            types = {name: TensorType(self.weights[name].shape, self.weights[name].dtype) for name in weights}
            declare_constants(net, types)
            declare_parameters(net, [name for name in declared_parameters(net) if name in types])
        return net

    def whole_net(self) -> NetDef:
        """With the model's own names for the outputs."""
        net = self.net(self.outputs)
        names = dict(zip(self.outputs, self._public_outputs, strict=True))
        net.op.extend(make_op("Alias", [own], [public]) for own, public in names.items() if own != public)
        net.external_output[:] = self._public_outputs
        return net

    def weights_of(self, net: NetDef) -> dict[str, Array]:
        return {name: self.weights[name] for name in net.external_input if name not in self.inputs}

    def model(self, outputs: Iterable[str]) -> Model:
        net = self.net(outputs)
        return Model(NetDef(), net, self.inputs, net.external_output, self.weights_of(net))
