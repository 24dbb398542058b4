"""Positions as rotations of pairs of features."""

from minifw.compiler.trace.primitives.indexing import add_at, take
from minifw.ops.context import Context, checked_indices
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.broadcasting import broadcasts_to, sum_to
from minifw.ops.nn.heads import headed_shape, packed, unpacked
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import FLOATS, INTEGERS, float_type, require_kind, same_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, ArrayModule, Shape, TensorType


class _Rotary(Operator):
    num_heads: int | None = None
    rotary_embedding_dim: int = 0
    interleaved: bool = False

    def headed(self, x: TensorType | Array) -> Shape:
        return headed_shape("X", x, "num_heads", self.num_heads)

    def check_inputs(self, x: TensorType, cos: TensorType, sin: TensorType, ids: TensorType | None = None) -> None:
        float_type(x, same_type(FLOATS, cos, sin))
        batch, _, length, size = self.headed(x)
        turned = self.rotary_embedding_dim or size
        require(0 < turned <= size and turned % 2 == 0, f"it turns pairs of a head's {size} features; got {turned}")
        rank = 2 if ids else 3
        is_right = cos.ndim == rank and cos.shape[-1] == turned // 2
        require(is_right, f"cos and sin need {rank} dimensions, the last of {turned // 2}; got the shape {cos.shape}")
        if ids:
            require_kind("position_ids", ids, INTEGERS)
        tokens = ids.shape if ids else cos.shape[:2]
        fits = len(tokens) == 2 and broadcasts_to(tokens, (batch, length))
        require(fits, f"it needs angles for {(batch, length)} tokens; got them for {tokens}")

    def rows(self, ctx: Context, table: Array, ids: Array) -> Array:
        return checked_indices(ctx, "position_ids", ids, len(table)).reshape(ids.size)

    def by_token(self, ctx: Context, table: Array, ids: Array = None) -> Array:
        """Cosines or sines as (batch, 1, length, pairs)."""
        if ids is not None:
            table = take(ctx.xp, table, self.rows(ctx, table, ids), 0).reshape(*ids.shape, table.shape[1])
        return table[:, None]

    def halves(self, x: Array, pairs: int) -> tuple[Array, Array]:
        """The first and the second feature of each pair."""
        if self.interleaved:
            return x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        return x[..., :pairs], x[..., pairs : 2 * pairs]

    def rotated(self, xp: ArrayModule, x: Array, cos: Array, sin: Array) -> Array:
        heads = unpacked(x, self.headed(x))
        pairs = cos.shape[-1]
        first, second = self.halves(heads, pairs)
        parts = [first * cos - second * sin, first * sin + second * cos]
        if self.interleaved:
            parts = [xp.stack(parts, -1).reshape(*heads.shape[:3], 2 * pairs)]
        return packed(xp.concatenate([*parts, heads[..., 2 * pairs :]], -1), x.shape)


class RotaryEmbedding(_Rotary, inputs="X cos sin position_ids?", outputs="Y", tables="cos sin"):
    """Rotates pairs among the first `rotary_embedding_dim` features of each head, by default among all.

    X is (batch, heads, length, size), or (batch, length, `num_heads` * size). A pair lies half those features apart,
    or with `interleaved` side by side. cos and sin are (batch, length, pairs), or have a row for each position.
    """

    def infer(self, x: TensorType, *angles: TensorType) -> list[TensorType]:
        self.check_inputs(x, *angles)
        return [x]

    def forward(self, ctx: Context, x: Array, cos: Array, sin: Array, *ids: Array) -> list[Array]:
        return [self.rotated(ctx.xp, x, self.by_token(ctx, cos, *ids), self.by_token(ctx, sin, *ids))]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("RotaryEmbeddingGradient", [g.dy(), *g.inputs], [g.dx(0), g.dx(1), g.dx(2)])]


class RotaryEmbeddingGradient(Backward, _Rotary, inputs="dY X cos sin position_ids?", outputs="dX dcos dsin"):
    """dX = dY, rotated back. cos and sin get gradients too."""

    def infer(self, dy: TensorType, x: TensorType, *angles: TensorType) -> list[TensorType]:
        self.check_inputs(x, *angles)
        return [same_type(FLOATS, dy, x), *angles[:2]]

    def forward(self, ctx: Context, dy: Array, x: Array, cos: Array, sin: Array, *ids: Array) -> list[Array]:
        dx = self.rotated(ctx.xp, dy, self.by_token(ctx, cos, *ids), -self.by_token(ctx, sin, *ids))
        first, second = self.halves(unpacked(x, self.headed(x)), cos.shape[-1])
        dfirst, dsecond = self.halves(unpacked(dy, self.headed(x)), cos.shape[-1])
        dcos = self.to_table(ctx, dfirst * first + dsecond * second, cos, *ids)
        dsin = self.to_table(ctx, dsecond * first - dfirst * second, sin, *ids)
        return [dx, dcos, dsin]

    def to_table(self, ctx: Context, terms: Array, table: Array, ids: Array = None) -> Array:
        """The gradient of `by_token`."""
        batch, length = table.shape[:2] if ids is None else ids.shape
        pairs = table.shape[-1]
        tokens = sum_to(terms, (batch, 1, length, pairs)).reshape(batch * length, pairs)
        if ids is None:
            return tokens.reshape(table.shape)
        return add_at(ctx.xp, tokens, self.rows(ctx, table, ids), 0, len(table))
