"""Between real numbers and integers: real = (integer - zero) * scale."""

from collections.abc import Sequence

import numpy as np

from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.primitives.indexing import take
from minifw.compiler.trace.primitives.integers import centred, signed, unsigned
from minifw.ops.context import Context
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import FLOATS, float_type, require_kind, require_shape, resolve_axis
from minifw.refusals import require
from minifw.tensor_types import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    UINT8,
    UINT16,
    Array,
    ArrayModule,
    DType,
    TensorType,
    limits_of,
    resized,
)

BYTES = (UINT8, INT8)


def require_type(port: str, x: TensorType, dtypes: Sequence[DType]) -> None:
    require(x.dtype in dtypes, f"{port} must be {' or '.join(map(str, dtypes))}; got {x}")


def _saturated(xp: ArrayModule, x: Array, low: Array, high: Array) -> Array:
    """The nearest int32 from `low` to `high`, with ties to even. NaN gives `low`."""
    x = xp.where(x > low, x, low)
    return xp.rint(xp.where(x < high, x, high)).astype(INT32)


def quantized(xp: ArrayModule, x: Array, scale: Array, zero: Array, by_reciprocal: bool = False) -> Array:
    """round(x / scale) + zero, saturated, in the type of `zero`."""
    if zero.dtype == INT8:
        return signed(quantized(xp, x, scale, unsigned(zero), by_reciprocal))
    low, high = limits_of(zero.dtype)
    offset = zero.astype(x.dtype)
    if by_reciprocal:
        return _saturated(xp, x * (1 / scale) + offset, low, high).astype(zero.dtype)
    return (_saturated(xp, x / scale, low - offset, high - offset) + zero.astype(INT32)).astype(zero.dtype)


def dequantized(x: Array, scale: Array, zero: Array) -> Array:
    """`zero` may be None."""
    return centred(x, zero, INT32).astype(scale.dtype) * scale


class _Linear(Operator, inputs="X scale zero?", outputs="Y", weights="scale zero", rows="X"):
    axis: int = 1
    block_size: int = 0

    def check(self) -> None:
        require(self.block_size >= 0, f"block_size must be at least 0; got {self.block_size}")

    def check_scale(self, x: TensorType, scale: TensorType, zero: TensorType | None) -> None:
        require_kind("scale", scale, FLOATS)
        if zero is not None and not zero.size == scale.size == 1:
            require_shape("zero", zero, scale.shape)
        if scale.size == 1:
            return
        axis = resolve_axis(self.axis, x.ndim)
        size = x.shape[axis]
        wanted = resized(x.shape, axis, ceil_div(size, self.block_size)) if self.block_size else (size,)
        require(scale.shape == wanted, f"for X {x.shape}, scale must be one number or {wanted}; got {scale.shape}")

    def mixes_rows(self, inputs: Sequence[TensorType]) -> bool:
        x, scale, *_ = inputs
        return scale.size > 1 and (self.block_size > 0 or self.axis % x.ndim == 0)

    def laid_over(self, xp: ArrayModule, x: Array, numbers: Array) -> Array:
        """Scales or zero points in a shape that broadcasts to that of x."""
        if numbers.size == 1:
            return numbers.reshape(())
        axis = self.axis % x.ndim
        if self.block_size:
            return take(xp, numbers, xp.asarray(np.arange(x.shape[axis]) // self.block_size), axis)
        return numbers.reshape(resized((1,) * x.ndim, axis, numbers.size))


class QuantizeLinear(_Linear):
    """Y = round(X / scale) + zero, with ties to even, saturated to the type of `zero`, which is by default uint8.

    There is one scale and zero point, or one for each index along `axis`, or for each `block_size` of those. NaN gives
    the least integer. `by_reciprocal` rounds X * (1 / scale) + zero, which is quicker, and differs only next to a tie.
    """

    by_reciprocal: bool = False

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType | None = None) -> list[TensorType]:
        float_type(x, scale)
        self.check_scale(x, scale, zero)
        if zero is not None:
            require_type("zero", zero, (*BYTES, UINT16, INT16))
        return [TensorType(x.shape, UINT8 if zero is None else zero.dtype)]

    def forward(self, ctx: Context, x: Array, scale: Array, zero: Array = None) -> list[Array]:
        xp = ctx.xp
        zero = xp.zeros((), UINT8) if zero is None else self.laid_over(xp, x, zero)
        return [quantized(xp, x, self.laid_over(xp, x, scale), zero, self.by_reciprocal)]


class DequantizeLinear(_Linear):
    """Y = (X - zero) * scale, in the type of `scale`. `axis` and `block_size` are as in QuantizeLinear."""

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType | None = None) -> list[TensorType]:
        require_type("X", x, (*BYTES, UINT16, INT16, INT32))
        self.check_scale(x, scale, zero)
        if zero is not None:
            require_type("zero", zero, [x.dtype])
        return [TensorType(x.shape, scale.dtype)]

    def forward(self, ctx: Context, x: Array, scale: Array, zero: Array = None) -> list[Array]:
        zero = None if zero is None else self.laid_over(ctx.xp, x, zero)
        return [dequantized(x, self.laid_over(ctx.xp, x, scale), zero)]


class DynamicQuantizeLinear(Operator, inputs="X", outputs="Y scale zero"):
    """X as uint8, with the scale and the zero point for which those span all of X and 0."""

    def infer(self, x: TensorType) -> list[TensorType]:
        require_type("X", x, [FLOAT32])
        return [TensorType(x.shape, UINT8), TensorType((), FLOAT32), TensorType((), UINT8)]

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        xp = ctx.xp
        # Channel by channel, a product can find the extremes of its result as it makes it.
        filled = x.reshape(x.shape or 1) if x.size else xp.zeros((1,), FLOAT32)
        channels = 1 if filled.ndim > 3 else filled.ndim - 1
        others = tuple(axis for axis in range(filled.ndim) if axis != channels)
        low = xp.minimum(filled.min(axis=others).min(), 0)
        high = xp.maximum(filled.max(axis=others).max(), 0)
        steps = limits_of(UINT8)[1]
        scale = xp.where(high == low, 1, (high - low) / steps)
        zero = _saturated(xp, -low / scale, 0, steps).astype(UINT8)
        return [quantized(xp, x, scale, zero), scale, zero]
