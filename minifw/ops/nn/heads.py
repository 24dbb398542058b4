"""Sequences whose features fall into heads.

They come as (batch, heads, length, size), or packed as (batch, length, heads * size).
"""

from minifw.refusals import Refusal, require
from minifw.tensor_types import Array, Shape, TensorType


def headed_shape(port: str, x: TensorType | Array, argument: str, heads: int | None) -> Shape:
    """(batch, heads, length, size). `heads` is the value of the argument that counts them."""
    require(x.ndim in (3, 4), f"{port} must have 3 or 4 dimensions; got the shape {x.shape}")
    if x.ndim == 4:
        require(heads in (None, x.shape[1]), f"{argument}={heads} does not fit {port}, which has the shape {x.shape}")
        return tuple(x.shape)
    batch, length, width = x.shape
    if heads is None or heads < 1 or width % heads:
        raise Refusal(f"{port} has 3 dimensions, so {argument} must divide its {width} features; got {heads}")
    return batch, heads, length, width // heads


def unpacked(x: Array, shape: Shape) -> Array:
    """x in the shape from `headed_shape`."""
    batch, heads, length, size = shape
    return x if x.ndim == 4 else x.reshape(batch, length, heads, size).transpose(0, 2, 1, 3)


def packed(x: Array, shape: Shape) -> Array:
    """The inverse of `unpacked`, for an array that had this shape."""
    return x if len(shape) == 4 else x.transpose(0, 2, 1, 3).reshape(shape)
