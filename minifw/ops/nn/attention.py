"""Scaled dot-product attention."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.broadcasting import broadcasts_to, sum_to
from minifw.ops.math.matmul import swapped
from minifw.ops.nn.heads import headed_shape, packed, unpacked
from minifw.ops.nn.softmax import softmax, softmax_gradient
from minifw.ops.schema import Backward, Gapped
from minifw.ops.shape_rules import FLOATS, TRUTHS, float_type, require_kind, require_shape, same_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, ArrayModule, Shape, TensorType, resized


class _Operands(NamedTuple):
    """Arrays or their types. Those that are left out are None."""

    q: Any
    k: Any
    v: Any
    mask: Any
    bias: Any
    past_key: Any
    past_value: Any


def _grouped(x: Array, groups: int) -> Array:
    """(batch, heads, length, n), with the heads that share their keys as the rows of one matrix."""
    batch, heads, length, n = x.shape
    return x.reshape(batch, groups, heads // groups * length, n)


def _times(x: Array, shared: Array) -> Array:
    """Each head's matrix times that of its group."""
    return (_grouped(x, shared.shape[1]) @ shared).reshape(*x.shape[:3], shared.shape[3])


def _query_numbers(xp: ArrayModule, batch: int, heads: int, length: int) -> Array:
    """A column for each head. Were it one for all heads, a mask made from it would be stored, for them to share."""
    rows = xp.arange(batch * heads * length).reshape(batch, heads, length, 1)
    return rows - rows[:, :, :1]


class _Attending(Gapped):
    q_num_heads: int | None = None
    kv_num_heads: int | None = None
    scale: float | None = None
    softcap: float = 0.0
    is_causal: bool = False
    pad_mask: bool = False

    def check(self) -> None:
        super().check()
        require(0 <= self.softcap < inf, f"softcap must be finite and not negative; got {self.softcap}")
        has_key, has_value = (port in self.input_ports for port in ("past_key", "past_value"))
        require(has_key == has_value, "it takes both of past_key and past_value, or neither")

    def operands(self, inputs: Sequence[Any]) -> _Operands:
        return _Operands(*self.with_gaps(inputs)[-len(_Operands._fields) :])

    def headed(self, x: _Operands) -> tuple[Shape, Shape, Shape]:
        return (
            headed_shape("Q", x.q, "q_num_heads", self.q_num_heads),
            headed_shape("K", x.k, "kv_num_heads", self.kv_num_heads),
            headed_shape("V", x.v, "kv_num_heads", self.kv_num_heads),
        )

    def result_types(self, x: _Operands) -> list[TensorType]:
        dtype = float_type(x.q, x.k, x.v, x.bias, x.past_key, x.past_value)
        shapes = f"Q {x.q.shape}, K {x.k.shape} and V {x.v.shape}"
        require(x.q.ndim == x.k.ndim == x.v.ndim, f"{shapes} must have the same number of dimensions")
        (batch, heads, length, size), k, v = self.headed(x)
        _, groups, keys, _ = k
        require(k[:3] == v[:3] and k[0] == batch, f"{shapes} need one batch, and K and V the same heads and length")
        require(size == k[3] > 0, f"the heads of Q and K need one size above 0; got {size} and {k[3]}")
        require(groups and heads % groups == 0, f"the {groups} heads of K must divide the {heads} heads of Q")
        if x.past_key:
            past = x.past_key.shape[2] if x.past_key.ndim == 4 else 0
            require_shape("past_key", x.past_key, resized(k, 2, past))
            require_shape("past_value", x.past_value, resized(v, 2, past))
            keys += past
        self.check_masks(x, (batch, heads, length, keys))
        y = (batch, heads, length, v[3]) if x.q.ndim == 4 else (batch, length, heads * v[3])
        return [TensorType(shape, dtype) for shape in (y, resized(k, 2, keys), resized(v, 2, keys))]

    def check_masks(self, x: _Operands, scores: Shape) -> None:
        if x.mask:
            require_kind("mask", x.mask, TRUTHS)
        for port, given in (("mask", x.mask), ("bias", x.bias)):
            if given:
                is_short = self.pad_mask and given.ndim and given.shape[-1] < scores[3]
                shape = (*given.shape[:-1], scores[3]) if is_short else given.shape
                require(broadcasts_to(shape, scores), f"{port} must broadcast to the scores' {scores}; got {given}")

    def sequences(self, xp: ArrayModule, x: _Operands) -> list[Array]:
        """The queries, and all the keys and values, as (batch, heads, length, size)."""
        q, k, v = map(unpacked, x[:3], self.headed(x))
        if x.past_key is None:
            return [q, k, v]
        return [q, xp.concatenate([x.past_key, k], 2), xp.concatenate([x.past_value, v], 2)]

    def factor(self, q: Array) -> float:
        return float(q.shape[3] ** -0.5) if self.scale is None else self.scale

    def scores(self, xp: ArrayModule, q: Array, k: Array) -> Array:
        scores = _times(q, swapped(k)) * self.factor(q)
        return xp.tanh(scores / self.softcap) * self.softcap if self.softcap else scores

    def padded(self, xp: ArrayModule, mask: Array, keys: int, fill: float) -> Array:
        if not (self.pad_mask and mask.ndim) or mask.shape[-1] == keys:
            return mask
        return xp.concatenate([mask, xp.full((*mask.shape[:-1], keys - mask.shape[-1]), fill, mask.dtype)], -1)

    def weights(self, xp: ArrayModule, scores: Array, x: _Operands) -> Array:
        """How much each query takes of each value."""
        if not scores.size:
            return scores
        keys = scores.shape[3]
        if x.bias is not None:
            scores = scores + self.padded(xp, x.bias, keys, -inf)
        if x.mask is not None:
            scores = xp.where(self.padded(xp, x.mask, keys, False), scores, -inf)
        if self.is_causal:
            past = 0 if x.past_key is None else x.past_key.shape[2]
            scores = xp.where(xp.arange(keys) <= _query_numbers(xp, *scores.shape[:3]) + past, scores, -inf)
        weights, _, _ = softmax(xp, scores, (3,))
        if x.bias is None and x.mask is None:
            return weights
        return xp.where(scores.max(axis=3, keepdims=True) == -inf, 0, weights)

    def multiply_adds(self, inputs: Sequence[TensorType]) -> int:
        x = self.operands(inputs)
        (batch, heads, length, size), _, _ = self.headed(x)
        _, _, keys, value_size = self.result_types(x)[2].shape
        return batch * heads * length * keys * (size + value_size)


class Attention(
    _Attending,
    inputs="Q K V mask? bias? past_key? past_value?",
    outputs="Y present_key? present_value?",
    joined="past_key past_value",
):
    """Y = Softmax(scale * Q @ K^T + bias) @ V for each head. The default scale is 1 / sqrt(a head's size).

    Q, K and V are (batch, heads, length, size), or (batch, length, heads * size) with `q_num_heads` and `kv_num_heads`.
    K and V may have fewer heads, each for a run of Q's. They are appended to the past ones, giving the present ones.
    A query sees only the keys where the boolean mask holds, and with `is_causal` none that is later than itself.
    If it sees none, its result is 0. With `pad_mask`, a mask or a bias with too few columns hides the later keys.
    With `softcap`, a score s becomes softcap * tanh(s / softcap) before the bias is added.
    """

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return self.result_types(self.operands(inputs))

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        x = self.operands(inputs)
        q, k, v = self.sequences(xp, x)
        y = _times(self.weights(xp, self.scores(xp, q, k), x), v)
        return [packed(y, ctx.outputs[0].shape), k, v]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        gradients = [g.dx(i) for i, port in enumerate(self.input_ports) if port != "mask"]
        return [g.op("AttentionGradient", [g.sole_dy(), *g.inputs], gradients)]

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * self.multiply_adds(inputs)


class AttentionGradient(Backward, _Attending, inputs="dY Q K V mask? bias? past_key? past_value?", outputs="dX+"):
    """A gradient for each input of Attention but the mask. It computes the weights again."""

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        x = self.operands(inputs)
        same_type(FLOATS, inputs[0], self.result_types(x)[0])
        return [given for given in x._replace(mask=None) if given]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        x = self.operands(inputs)
        q, k, v = self.sequences(xp, x)
        groups = k.shape[1]
        dy = unpacked(inputs[0], (*q.shape[:3], v.shape[3]))
        scores = self.scores(xp, q, k)
        weights = self.weights(xp, scores, x)
        dbiased = softmax_gradient(weights, _times(dy, swapped(v)), (3,))
        dscores = dbiased * (1 - (scores / self.softcap) ** 2) if self.softcap else dbiased
        dproducts = dscores * self.factor(q)
        dk = swapped(_grouped(dproducts, groups)) @ _grouped(q, groups)
        dv = swapped(_grouped(weights, groups)) @ _grouped(dy, groups)
        past = 0 if x.past_key is None else x.past_key.shape[2]
        new = _times(dproducts, k), dk[:, :, past:], dv[:, :, past:]
        gradients = [packed(dx, given.shape) for dx, given in zip(new, x, strict=False)]
        if x.bias is not None:
            covered = dbiased[..., : x.bias.shape[-1]] if self.pad_mask and x.bias.ndim else dbiased
            gradients.append(sum_to(covered, x.bias.shape))
        return gradients if x.past_key is None else [*gradients, dk[:, :, :past], dv[:, :, :past]]

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 5 * self.multiply_adds(inputs)
