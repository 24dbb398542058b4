"""Operators that only scale and shift each channel, and so can become part of the convolution before them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from minifw.ops.schema import instantiate
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal
from minifw.tensor_types import Array, Shape


def _of_normalization(
    operator: Any, order: str, scale: Array, bias: Array, *statistics: Array
) -> tuple[Array, Array] | None:
    if operator.order != order or not getattr(operator, "is_test", True):
        return None
    if not statistics:
        return scale, bias
    mean, variance = statistics
    factor = scale * operator.inverse_std(np, variance)
    return factor, bias - mean * factor


def _by_channel(operator: Any, pixel: Shape, numbers: Array) -> Array | None:
    """The second operand of a Mul or an Add, if it is the same for every pixel."""
    try:
        return np.broadcast_to(numbers.reshape(operator.aligned(pixel, numbers.shape)), pixel).ravel()
    except (Refusal, ValueError):
        return None


def factor_and_term(
    op: OperatorDef, weights: Mapping[str, Array], order: str, pixel: Shape
) -> tuple[Array, Array] | None:
    """For each channel, if that is all that the operator does. `pixel` is the shape of one image of one pixel."""
    if op.type not in ("SpatialBN", "AffineChannel", "Mul", "Add") or not weights.keys() >= {*op.input[1:]}:
        return None
    operator = instantiate(op)
    arrays = [weights[name].astype(float) for name in op.input[1:]]
    if op.type in ("SpatialBN", "AffineChannel"):
        return _of_normalization(operator, order, *arrays)
    numbers = _by_channel(operator, pixel, *arrays)
    if numbers is None or not np.isfinite(numbers).all():
        return None
    return (numbers, np.zeros_like(numbers)) if op.type == "Mul" else (np.ones_like(numbers), numbers)
