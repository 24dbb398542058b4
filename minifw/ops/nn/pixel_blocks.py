"""Moving square blocks of pixels into the channels, and back."""

from typing import ClassVar, Literal

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.nn.window_arguments import MAX_STEP
from minifw.ops.schema import Operator
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, Shape, TensorType

_SPATIAL = "nchywx"
"""The axes of the larger images, where (y, x) is a pixel's place in its block."""
_DEEP = {"DCR": "nyxchw", "CRD": "ncyxhw"}
"""The axes of the deeper images, by `mode`."""


class _Blocks(Operator, inputs="X", outputs="Y", widens=False):
    blocksize: int
    mode: Literal["DCR", "CRD"] = "DCR"
    inverse: ClassVar[str]

    def check(self) -> None:
        require(1 <= self.blocksize <= MAX_STEP, f"blocksize must be from 1 to {MAX_STEP}; got {self.blocksize}")

    def sizes(self, x: TensorType) -> Shape:
        require(x.ndim == 4, f"X must be (N, C, H, W); got {x.shape}")
        return x.shape

    def rearranged(self, ctx: Context, x: Array, deep: Shape, source: str, target: str) -> Array:
        """From one order of the axes to the other. `deep` is the shape of the deeper images."""
        shape = ctx.outputs[0].shape
        if not x.size:
            return x.reshape(shape)
        n, channels, h, w = deep
        k = self.blocksize
        sizes = {"n": n, "c": channels // k**2, "h": h, "w": w, "y": k, "x": k}
        return x.reshape([sizes[axis] for axis in source]).transpose([*map(source.index, target)]).reshape(shape)

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op(self.inverse, [g.dy()], [g.dx()])]


class DepthToSpace(_Blocks):
    """Each pixel becomes a block of `blocksize` squared, with that many times fewer channels.

    The place in the block is the outer part of a channel's number for the `mode` "DCR", and the inner one for "CRD",
    which is PyTorch's pixel shuffle.
    """

    inverse = "SpaceToDepth"

    def infer(self, x: TensorType) -> list[TensorType]:
        n, channels, h, w = self.sizes(x)
        k = self.blocksize
        require(channels % k**2 == 0, f"the square of blocksize={k} must divide the {channels} channels")
        return [TensorType((n, channels // k**2, h * k, w * k), x.dtype)]

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        return [self.rearranged(ctx, x, x.shape, _DEEP[self.mode], _SPATIAL)]


class SpaceToDepth(_Blocks):
    """The inverse of DepthToSpace."""

    inverse = "DepthToSpace"

    def infer(self, x: TensorType) -> list[TensorType]:
        n, channels, h, w = self.sizes(x)
        k = self.blocksize
        require(h % k == 0 and w % k == 0, f"blocksize={k} must divide the sides {h} and {w}")
        return [TensorType((n, channels * k**2, h // k, w // k), x.dtype)]

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        return [self.rearranged(ctx, x, ctx.outputs[0].shape, _SPATIAL, _DEEP[self.mode])]
