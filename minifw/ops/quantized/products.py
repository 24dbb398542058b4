"""Convolutions and matrix products of bytes. Their sums are exact."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from operator import add

from minifw.compiler.trace.primitives.convolution import convolve
from minifw.compiler.trace.primitives.integers import centred, convolve_bytes
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.ops.context import Context
from minifw.ops.math.matmul import Batched, Dense, as_matrix
from minifw.ops.nn.conv import Convolution
from minifw.ops.quantized.linear import BYTES, require_type
from minifw.ops.schema import Gapped
from minifw.ops.shape_rules import require_shape
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, FLOAT64, INT32, Array, ArrayModule, Shape, TensorType, resized

MAX_TERMS = (2**31 - 1) // 255**2
"""The longest sum of products of bytes, each less its zero point, that always fits int32."""
_FLOAT32_TERMS = 2**24 // 255**2
"""And that float32 holds exactly."""

_ONE_PIXEL = Window([Axis(1, 1, 1)])


def _check_numbers(port: str, numbers: TensorType, *shapes: Shape) -> None:
    """The rule for scales and zero points: one number, or else one of the shapes."""
    wanted = " or ".join(["one number", *map(str, shapes)])
    require(numbers.size == 1 or numbers.shape in shapes, f"{port} must be {wanted}; got {numbers.shape}")


def _check_bytes(port: str, x: TensorType, zero: TensorType | None, *shapes: Shape) -> None:
    require_type(port, x, BYTES)
    if zero is not None:
        require_type(f"{port}_zero", zero, [x.dtype])
        _check_numbers(f"{port}_zero", zero, *shapes)


def _require_short(terms: int) -> None:
    require(terms <= MAX_TERMS, f"a sum of {terms} products may overflow int32; the limit is {MAX_TERMS}")


def sums_of_windows(
    xp: ArrayModule, x: Array, w: Array, window: Window, group: int, x_zero: Array, w_zero: Array
) -> Array:
    """The convolution of x - x_zero with w - w_zero, channels-last. It is int32, or float64 where that may overflow."""
    x_zero = None if x_zero is None else x_zero.reshape(())
    w_zero = None if w_zero is None else w_zero.reshape(resized((1,) * w.ndim, 0, w_zero.size))
    if prod(w.shape[1:]) > MAX_TERMS:
        return convolve(xp, centred(x, x_zero, FLOAT64), centred(w, w_zero, FLOAT64), window, group)
    return convolve_bytes(xp, x, w, window, group, x_zero, w_zero)


def sums_of_rows(xp: ArrayModule, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
    """(x - x_zero) @ (w - w_zero).T of matrices, likewise."""
    if not w.size:
        return xp.zeros((len(x), len(w)), INT32)
    return sums_of_windows(xp, x[:, None], w[:, None], _ONE_PIXEL, 1, x_zero, w_zero)[:, 0]


def _product_in_pieces(a: Array, b: Array) -> Array:
    """a @ b as int32, from sums that are short enough to be exact in float32."""
    starts = range(0, a.shape[-1] or 1, _FLOAT32_TERMS)
    pieces = [slice(start, start + _FLOAT32_TERMS) for start in starts]
    return reduce(add, ((a[..., piece] @ b[..., piece, :]).astype(INT32) for piece in pieces))


def rescaled(sums: Array, x_scale: Array, w_scale: Array, b: Array) -> Array:
    """The real numbers that sums stand for, plus a bias that is None, real, or in the units of the sums."""
    scale = x_scale.reshape(()) * w_scale.reshape(w_scale.size)
    y = sums.astype(FLOAT32) * scale
    if b is None:
        return y
    if b.dtype == INT32:
        b = (b.astype(FLOAT32) * scale).ravel()  # as an array of its own, it leaves the multiply-add to y
    return y + b


class _ConvolvesBytes(Convolution):
    def check(self) -> None:
        super().check()
        require(not self.fuse_relu_before_depthwise_conv, "fuse_relu_before_depthwise_conv is only for floats")

    def sums(self, ctx: Context, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        x = self.channels_last(ctx, x)
        w = self.channels_last(ctx, w)
        return sums_of_windows(ctx.xp, x, w, *self.window_and_groups(x, w), x_zero, w_zero)

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * self.multiply_adds(inputs[0], inputs[self.input_ports.index("W")])


class ConvInteger(Gapped, _ConvolvesBytes, inputs="X W X_zero? W_zero?", outputs="Y", weights="W W_zero", rows="X"):
    """The Conv of X - X_zero with W - W_zero, as int32. X and W are int8 or uint8, and W_zero may be per filter."""

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        x, w, x_zero, w_zero = self.with_gaps(inputs)
        shape = self.output_shape(x, w)
        _check_bytes("X", x, x_zero)
        _check_bytes("W", w, w_zero, w.shape[:1])
        _require_short(prod(w.shape[1:]))
        return [TensorType(shape, INT32)]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        return [self.in_order(ctx, self.sums(ctx, *self.with_gaps(inputs)))]


class MatMulInteger(Batched, Gapped, inputs="A B A_zero? B_zero?", weights="B B_zero"):
    """(A - A_zero) @ (B - B_zero) as int32, with the axes of NumPy's `matmul`. A and B are int8 or uint8.

    A_zero may have a number for each row of A, and B_zero for each column of B.
    """

    broadcast: bool = True
    keepdims: bool = False

    def check(self) -> None:
        super().check()
        require(not (self.trans_a or self.trans_b or self.keepdims), "it takes no trans_a, trans_b or keepdims")

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        a, b, a_zero, b_zero = self.with_gaps(inputs)
        shape = self.output_shape(a.shape, b.shape)
        _check_bytes("A", a, a_zero, *([a.shape[-2:-1], (*a.shape[:-1], 1)] if a.ndim > 1 else []))
        _check_bytes("B", b, b_zero, *([b.shape[-1:], resized(b.shape, b.ndim - 2, 1)] if b.ndim > 1 else []))
        _require_short(a.shape[-1])
        return [TensorType(shape, INT32)]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        a, b, a_zero, b_zero = self.with_gaps(inputs)
        a, b = self.matrices(a, b)
        terms = a.shape[-1]
        if b.ndim == 2 and (a_zero is None or a_zero.size == 1):
            y = sums_of_rows(ctx.xp, a.reshape(prod(a.shape[:-1]), terms), b.T, a_zero, b_zero)
        else:
            if a_zero is not None and a_zero.ndim == 1:
                a_zero = a_zero[:, None]
            y = _product_in_pieces(centred(a, a_zero, FLOAT32), centred(b, b_zero, FLOAT32))
        return [y.reshape(ctx.outputs[0].shape)]


class _Layer(
    Gapped,
    inputs="X X_scale X_zero W W_scale b? W_zero?",
    outputs="Y",
    weights="X_scale X_zero W W_scale b W_zero",
    rows="X",
):
    def check_inputs(self, inputs: Sequence[TensorType], filters: int) -> None:
        x, x_scale, x_zero, w, w_scale, b, w_zero = self.with_gaps(inputs)
        _check_bytes("X", x, x_zero)
        _check_bytes("W", w, w_zero, (filters,))
        require_type("X_scale", x_scale, [FLOAT32])
        require_type("W_scale", w_scale, [FLOAT32])
        _check_numbers("X_scale", x_scale)
        _check_numbers("W_scale", w_scale, (filters,))
        if b is not None:
            require_type("b", b, (FLOAT32, INT32))
            require_shape("b", b, (filters,))


class QuantizedConv(_Layer, _ConvolvesBytes):
    """The Conv of dequantised X and W, as float32. The products are of bytes, and only their sums are scaled.

    W may have a scale and a zero point for each filter. b is float32, or int32 with the scale X_scale * W_scale.
    """

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        x, _, _, w, *_ = inputs
        shape = self.output_shape(x, w)
        self.check_inputs(inputs, w.shape[0])
        return [TensorType(shape, FLOAT32)]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        x, x_scale, x_zero, w, w_scale, b, w_zero = self.with_gaps(inputs)
        return [self.in_order(ctx, rescaled(self.sums(ctx, x, w, x_zero, w_zero), x_scale, w_scale, b))]


class QuantizedFC(_Layer, Dense):
    """The FC of dequantised X and W, as float32. Its other inputs are as in QuantizedConv."""

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        x, _, _, w, *_ = inputs
        shape = self.output_shape(x, w)
        self.check_inputs(inputs, shape[-1])
        return [TensorType(shape, FLOAT32)]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        x, x_scale, x_zero, w, w_scale, b, w_zero = self.with_gaps(inputs)
        sums = sums_of_rows(ctx.xp, as_matrix(x, self.axis), as_matrix(w, self.axis_w), x_zero, w_zero)
        return [rescaled(sums, x_scale, w_scale, b).reshape(ctx.outputs[0].shape)]

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        x, _, _, w, *_ = inputs
        return 2 * prod(x.shape[: self.axis]) * w.size
