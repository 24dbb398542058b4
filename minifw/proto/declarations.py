"""What a predict net says about its blobs, in arguments of the net that Caffe2 ignores."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minifw.proto.caffe2_pb2 import Argument, NetDef, TensorProto
from minifw.proto.files import FormatError
from minifw.proto.tensors import data_type_of, dtype_of
from minifw.tensor_types import DType, Shape, TensorType

INPUTS = "model_inputs"
_CONSTANTS = "model_constants"
_PARAMETERS = "model_parameters"
_INTERFACE = "model_interface"

FREE = -1
"""A dimension of a declared input that may have any size."""

Dims = tuple[int | str | None, ...]
"""A shape in which a name, or None, stands for any size."""


InputShapes = Mapping[str, Sequence[int | str | None]]


def as_dims(shape: Shape) -> Dims:
    """A declared shape, with None for each free size."""
    return tuple(None if size == FREE else size for size in shape)


def as_declared(dims: Dims) -> Shape:
    return tuple(size if isinstance(size, int) else FREE for size in dims)


class BlobInfo(NamedTuple):
    """An input or an output of a model. What is not known is None."""

    name: str
    shape: Dims | None
    dtype: DType | None

    @property
    def declared(self) -> TensorType | None:
        return None if self.shape is None or self.dtype is None else TensorType(as_declared(self.shape), self.dtype)


def _declare(net: NetDef, argument: Argument) -> None:
    others = [other for other in net.arg if other.name != argument.name]
    net.ClearField("arg")
    net.arg.extend([*others, argument])


def _declare_types(net: NetDef, name: str, types: Mapping[str, TensorType | None]) -> None:
    tensors = [
        TensorProto(name=blob, dims=x.shape, data_type=data_type_of(x.dtype))
        if x
        else TensorProto(name=blob, data_type=TensorProto.UNDEFINED)
        for blob, x in types.items()
    ]
    _declare(net, Argument(name=name, tensors=tensors))


def declared_types(net: NetDef, name: str) -> dict[str, TensorType | None]:
    tensors = (x for argument in net.arg if argument.name == name for x in argument.tensors)
    return {x.name: TensorType(tuple(x.dims), dtype_of(x.data_type)) if x.data_type else None for x in tensors}


def declare_inputs(net: NetDef, inputs: Mapping[str, TensorType | None]) -> None:
    """Record what its inputs are, with their types where those are known."""
    _declare_types(net, INPUTS, inputs)


def declare_constants(net: NetDef, constants: Mapping[str, TensorType]) -> None:
    """Record which blobs seldom change. That only bears on speed: any of them may still be fed or trained."""
    _declare_types(net, _CONSTANTS, constants)


def declared_constants(net: NetDef) -> dict[str, TensorType]:
    return {name: x for name, x in declared_types(net, _CONSTANTS).items() if x}


def declare_parameters(net: NetDef, names: Iterable[str]) -> None:
    """Record which constants the model's file holds as weights of floats, and so may have been trained."""
    _declare(net, Argument(name=_PARAMETERS, strings=[name.encode() for name in names]))


def declared_parameters(net: NetDef) -> list[str]:
    names = (name for argument in net.arg if argument.name == _PARAMETERS for name in argument.strings)
    return [name.decode(errors="replace") for name in names]


def declare_interface(net: NetDef, blobs: Iterable[BlobInfo]) -> None:
    """Record the inputs and outputs as the model's file states them, with the names of free sizes."""
    rows = [(name, shape, None if dtype is None else dtype.name) for name, shape, dtype in blobs]
    _declare(net, Argument(name=_INTERFACE, s=json.dumps(rows).encode()))


def declared_interface(net: NetDef) -> dict[str, BlobInfo]:
    try:
        rows = (row for argument in net.arg if argument.name == _INTERFACE for row in json.loads(argument.s))
        return {
            name: BlobInfo(name, None if shape is None else tuple(shape), dtype and np.dtype(dtype))
            for name, shape, dtype in rows
        }
    except (TypeError, ValueError, RecursionError, SyntaxError):
        raise FormatError(f"net {net.name!r} is damaged: its argument {_INTERFACE!r} cannot be read") from None
