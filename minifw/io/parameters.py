"""Telling a model's parameters from its other weights: statistics, settings and constants."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from minifw.ops.schema import instantiate
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.declarations import declared_interface, declared_parameters
from minifw.tensor_types import Array

LEAST_MASK = 16
"""A tensor of so many elements with only two values is a mask."""
LEAST_NORMALISED_DEPTH = 8
"""So many convolutions with residual sums are seldom trained without a normalisation."""

_NOT_LEARNT = {"Sub", "Div", "Pow", "Clip", "Dropout", "EQ", "NE", "LT", "LE", "GT", "GE"}
"""A weight that only these read is a constant, such as the mean of the images."""
_MADE_UP_NAME = re.compile(r"val_\d+|onnx::.*")
_FOLDED_BIAS = re.compile(r"onnx::Conv(Transpose)?_\d+|.*weight_bias")
"""What each of PyTorch's exporters calls a bias into which it has folded a batch norm."""
_NORMALISATIONS = ("SpatialBN", "GroupNorm", "InstanceNorm", "LayerNorm", "LRN")


def statistics(op: OperatorDef) -> Sequence[str]:
    """The running mean and variance of a batch norm."""
    return op.input[3:5] if op.type == "SpatialBN" else ()


def _may_learn(op: OperatorDef) -> list[str]:
    operator = instantiate(op)
    settings = operator.traits.shape_inputs.split()
    names = (name for name, port in zip(op.input, operator.input_ports, strict=True) if port not in settings)
    return [] if op.type in _NOT_LEARNT else [name for name in names if name not in statistics(op)]


def _is_constant(name: str, x: Array) -> bool:
    if x.dtype.kind != "f" or not x.size or not np.isfinite(x).all():
        return True
    if x.size == 1:
        return bool(_MADE_UP_NAME.fullmatch(name))
    low, high = x.min(), x.max()
    return bool(x.size >= LEAST_MASK and low != high and ((x == low) | (x == high)).all())


def find_parameters(net: NetDef, weights: Mapping[str, Array]) -> list[str]:
    """In the order of use. An imported net says which weights its file held, apart from its Constant nodes."""
    held = set(declared_parameters(net) if declared_interface(net) else weights)
    used = dict.fromkeys(name for op in net.op for name in _may_learn(op))
    return [name for name in used if name in held and name in weights and not _is_constant(name, weights[name])]


def warn_of_folded_batch_norm(net: NetDef, trained: Collection[str], label: str) -> None:
    biases = [op.input[2] for op in net.op if "Conv" in op.type and op.input[2:] and op.input[1] in trained]
    kinds = {op.type for op in net.op}
    is_bare = kinds.isdisjoint(_NORMALISATIONS) and not kinds.isdisjoint(("Add", "Sum"))
    if any(map(_FOLDED_BIAS.fullmatch, biases)) or (is_bare and len(biases) >= LEAST_NORMALISED_DEPTH):
        warnings.warn(
            f"{label} seems to have had its batch norm folded into its convolutions, which then train badly at usual "
            "learning rates. Export it again: give torch.onnx.export optimize=False, or with dynamo=False, "
            "do_constant_folding=False. Or freeze the convolutions",
            stacklevel=3,
        )
