"""The rule for an input whose shape follows from the others'."""

from minifw.refusals import Refusal
from minifw.tensor_types import Shape, TensorType


def require_shape(port: str, x: TensorType, shape: Shape) -> None:
    if x.shape != shape:
        raise Refusal(f"{port} must have the shape {shape}; got {x.shape}")
