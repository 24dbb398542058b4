"""Matrix products: FC, MatMul and BatchMatMul."""

from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from typing import ClassVar

from minifw.compiler.trace.hints import Hints
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.moments import sum_over
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import float_type, require_shape, resolve_axis
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, Shape, TensorType


def _sides(shape: Shape, axis: int, name: str, transposed: bool = False) -> tuple[int, int]:
    """The rows and columns of a tensor that is flattened before `axis` and from it on, and then maybe transposed."""
    axis = resolve_axis(axis, len(shape), name)
    rows = prod(shape[:axis])
    columns = prod(shape[axis:])
    return (columns, rows) if transposed else (rows, columns)


def as_matrix(x: Array, axis: int, transposed: bool = False) -> Array:
    matrix = x.reshape(_sides(x.shape, axis, "axis"))
    return matrix.T if transposed else matrix


class Dense(Operator, abstract=True, weights="W b"):
    axis: int = 1
    axis_w: int = 1
    float16_compute: bool = False  # a GPU may then keep sums of float16 in float16

    outputs_first: ClassVar[bool] = True
    """Whether W is (outputs, inputs)."""

    @property
    def hints(self) -> Hints:
        return super().hints._replace(sums_in_halves=self.float16_compute)

    def output_shape(self, x: TensorType, w: TensorType) -> Shape:
        _, k = _sides(x.shape, self.axis, "axis")
        inputs, outputs = _sides(w.shape, self.axis_w, "axis_w", self.outputs_first)
        require(k == inputs, f"X {x.shape} has rows of {k} from axis {self.axis}, but W {w.shape} takes {inputs}")
        return (*x.shape[: self.axis], outputs)

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        x, w, _ = inputs
        products = 2 if self.n_outputs == 3 else 1
        return 2 * prod(x.shape[: self.axis]) * w.size * products


class FC(Dense, inputs="X W b", outputs="Y", rows="X"):
    """Y = X @ W.T + b. X is a matrix of the axes before `axis` by the rest, and W likewise with `axis_w`."""

    def infer(self, x: TensorType, w: TensorType, b: TensorType) -> list[TensorType]:
        shape = self.output_shape(x, w)
        require_shape("b", b, shape[-1:])
        return [TensorType(shape, float_type(x, w, b))]

    def forward(self, ctx: Context, x: Array, w: Array, b: Array) -> list[Array]:
        y = as_matrix(x, self.axis) @ as_matrix(w, self.axis_w, self.outputs_first) + b
        return [y.reshape(ctx.outputs[0].shape)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op(f"{g.definition.type}Gradient", [*g.inputs[:2], g.dy()], [g.dx(1), g.dx(2), g.dx(0)])]


class FCGradient(Dense, inputs="X W dY", outputs="dW db dX?", weights="W"):
    """The gradients of FC."""

    def infer(self, x: TensorType, w: TensorType, dy: TensorType) -> list[TensorType]:
        require_shape("dY", dy, self.output_shape(x, w))
        return [w, TensorType(dy.shape[-1:], float_type(x, w, dy)), x]

    def forward(self, ctx: Context, x: Array, w: Array, dy: Array) -> list[Array]:
        rows = as_matrix(x, self.axis)
        dy = as_matrix(dy, -1)
        dw = dy.T @ rows if self.outputs_first else rows.T @ dy
        outputs = [dw.reshape(w.shape), sum_over(dy, (0,))]
        if self.n_outputs == 3:
            outputs.append((dy @ as_matrix(w, self.axis_w, not self.outputs_first)).reshape(x.shape))
        return outputs


class FCTransposed(FC):
    """Y = X @ W + b, with X and W flattened as in FC."""

    outputs_first: ClassVar[bool] = False


class FCTransposedGradient(FCGradient):
    """The gradients of FCTransposed."""

    outputs_first: ClassVar[bool] = False


Factor = tuple[int | None, bool]
"""An input of a product, or None for its output's gradient, and whether it is transposed."""


class _Product(Operator, inputs="A B", outputs="Y"):
    trans_a: bool = False
    trans_b: bool = False

    def gradient_factors(self) -> list[tuple[Factor, Factor]]:
        """dA and dB as products. For a transposed input, the product is transposed: (P Q).T = Q.T P.T."""
        a, b, dy = 0, 1, None
        da = ((b, self.trans_b), (dy, True)) if self.trans_a else ((dy, False), (b, not self.trans_b))
        db = ((dy, True), (a, self.trans_a)) if self.trans_b else ((a, not self.trans_a), (dy, False))
        return [da, db]

    def gradient_op(self, g: GradientMaker, index: int, extra: Sequence[str] = (), **arguments: int) -> OperatorDef:
        factors = self.gradient_factors()[index]
        inputs = [g.dy() if source is None else g.inputs[source] for source, _ in factors]
        flags = {f"trans_{side}": 1 for side, (_, transposed) in zip("ab", factors, strict=True) if transposed}
        return g.op(g.definition.type, [*inputs, *extra], [g.dx(index)], inherit=False, **flags, **arguments)


class MatMul(_Product, inputs="A B like?"):
    """Y = A @ B, each flattened to a matrix at its axis and then maybe transposed. Y takes the shape of `like`."""

    axis_a: int = 1
    axis_b: int = 1

    def infer(self, a: TensorType, b: TensorType, like: TensorType | None = None) -> list[TensorType]:
        m, k = left = _sides(a.shape, self.axis_a, "axis_a", self.trans_a)
        inner, n = right = _sides(b.shape, self.axis_b, "axis_b", self.trans_b)
        require(k == inner, f"A and B are matrices of {left} and {right}, whose inner sizes differ")
        require(like is None or like.size == m * n, f"a product of {(m, n)} cannot take the shape of {like}")
        return [TensorType((m, n) if like is None else like.shape, float_type(a, b))]

    def forward(self, ctx: Context, a: Array, b: Array, like: Array = None) -> list[Array]:
        y = as_matrix(a, self.axis_a, self.trans_a) @ as_matrix(b, self.axis_b, self.trans_b)
        return [y.reshape(ctx.outputs[0].shape)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        require(self.n_inputs == 2, "with a third input it has no gradient; use Reshape")
        ops = []
        for i, ((left, _), _) in enumerate(self.gradient_factors()):
            other_axis = self.axis_b if i == 0 else self.axis_a
            argument = "axis_b" if left is None else "axis_a"  # the other input is on whichever side dY is not
            ops.append(self.gradient_op(g, i, [g.inputs[i]], **{argument: other_axis}))
        return ops

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * outputs[0].size * _sides(inputs[0].shape, self.axis_a, "axis_a", self.trans_a)[1]


def swapped(x: Array) -> Array:
    return x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _last_sides(shape: Shape, transposed: bool) -> Shape:
    return (shape[-1], shape[-2]) if transposed else shape[-2:]


class Batched(_Product, abstract=True):
    broadcast: bool = False
    keepdims: bool = True

    def layout(self, a: Shape, b: Shape) -> tuple[Shape, int, int, int]:
        """The batch axes, and the sizes of an (m, k) by (k, n) product."""
        require(a and b, f"A and B need at least 1 dimension; got {a} and {b}")
        m, k = (1, *a) if len(a) == 1 else _last_sides(a, self.trans_a)
        inner, n = (*b, 1) if len(b) == 1 else _last_sides(b, self.trans_b)
        require(k == inner, f"A {a} and B {b} hold matrices of {(m, k)} and {(inner, n)}, whose inner sizes differ")
        same = a[:-2] == b[:-2] or 1 in (len(a), len(b))
        require(same or self.broadcast, f"the batch axes of A {a} and B {b} differ, which needs broadcast=1")
        pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
        require(all(p == q or 1 in (p, q) for p, q in pairs), f"the batch axes of A {a} and B {b} do not broadcast")
        return tuple(q if p == 1 else p for p, q in pairs), m, k, n

    def output_shape(self, a: Shape, b: Shape) -> Shape:
        batch, m, _, n = self.layout(a, b)
        rows = [m] if len(a) > 1 else []
        columns = [n] if len(b) > 1 else []
        return (*batch, *rows, *columns) or (1,) * self.keepdims

    def matrices(self, a: Array, b: Array) -> tuple[Array, Array]:
        if a.ndim == 1:
            a = a.reshape(1, a.shape[0])
        elif self.trans_a:
            a = swapped(a)
        if b.ndim == 1:
            b = b.reshape(b.shape[0], 1)
        elif self.trans_b:
            b = swapped(b)
        return a, b

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        batch, *sizes = self.layout(inputs[0].shape, inputs[1].shape)
        return 2 * prod(batch) * prod(sizes) * self.n_outputs


class BatchMatMul(Batched):
    """Y = A @ B over the last two axes, which may be transposed first. A vector is a row in A and a column in B.

    With `broadcast`, the other axes broadcast as in NumPy. Two vectors give the shape (1,), or () without `keepdims`.
    """

    def infer(self, a: TensorType, b: TensorType) -> list[TensorType]:
        # Caffe2's gradient is two more products, which are right for matrices only.
        if self.definition.is_gradient_op:
            require(min(a.ndim, b.ndim) > 1, "the gradient with a vector needs broadcast=1")
        return [TensorType(self.output_shape(a.shape, b.shape), float_type(a, b))]

    def forward(self, ctx: Context, a: Array, b: Array) -> list[Array]:
        a, b = self.matrices(a, b)
        return [(a @ b).reshape(ctx.outputs[0].shape)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        if self.broadcast:
            return [g.op("BatchMatMulGradient", [*g.inputs, g.dy()], [g.dx(0), g.dx(1)])]
        return [self.gradient_op(g, 0), self.gradient_op(g, 1)]


class BatchMatMulGradient(Batched, inputs="A B dY", outputs="dA dB"):
    """The gradients of a BatchMatMul that broadcasts."""

    def infer(self, a: TensorType, b: TensorType, dy: TensorType) -> list[TensorType]:
        float_type(a, b, dy)
        require_shape("dY", dy, self.output_shape(a.shape, b.shape))
        return [a, b]

    def forward(self, ctx: Context, a: Array, b: Array, dy: Array) -> list[Array]:
        batch, m, _, n = self.layout(a.shape, b.shape)
        left, right = self.matrices(a, b)
        dy = dy.reshape(*batch, m, n)
        da = dy @ swapped(right)
        db = swapped(left) @ dy
        gradients = []
        for x, dx, transposed in ((a, da, self.trans_a), (b, db, self.trans_b)):
            own_batch = x.shape[:-2]
            padded = (1,) * (len(batch) - len(own_batch)) + own_batch
            spread = tuple(i for i, size in enumerate(padded) if size != batch[i])
            dx = dx.sum(axis=spread, keepdims=True) if spread else dx
            gradients.append((swapped(dx) if transposed else dx).reshape(x.shape))
        return gradients
