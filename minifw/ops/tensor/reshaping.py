"""Operators that rearrange a tensor without computing anything."""

from math import prod

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import INTEGERS, float_type, integers_in, require_rank, require_single, resolve_axis
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require
from minifw.tensor_types import INT64, Array, Shape, TensorType, resized


class _View(Operator, inputs="X", outputs="Y", in_place="X:Y", widens=False):
    """The same elements in another shape."""

    def new_shape(self, *inputs: TensorType) -> Shape:
        raise NotImplementedError

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        x = inputs[0]
        shape = self.new_shape(*inputs)
        require(prod(shape) == x.size, f"the shape {shape} does not hold the {x.size} elements of {x.shape}")
        return [TensorType(shape, x.dtype), TensorType((x.ndim,), INT64, x.shape)][: self.n_outputs]

    def forward(self, ctx: Context, x: Array, *_: Array) -> list[Array]:
        return [x.reshape(ctx.outputs[0].shape)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("ResizeLike", [g.dy(), g.x()], [g.dx()])]


class Reshape(_View, inputs="X shape?", outputs="Y old_shape", shape_inputs="shape", constant_outputs="old_shape"):
    """X in the `shape` of an argument or an input. One size may be -1, for what is left.

    A 0 copies X's size at that position, unless X is empty.
    """

    shape: tuple[int, ...] | None = None

    def check(self) -> None:
        as_input = self.n_inputs == 2
        require((self.shape is None) == as_input, "it needs either the argument 'shape' or a second input, not both")

    def new_shape(self, *inputs: TensorType) -> Shape:
        x = inputs[0]
        asked = integers_in("shape", inputs[1]) if self.shape is None else self.shape
        require_rank("the output", asked)
        shape = tuple(x.shape[i] if size == 0 and x.size and i < x.ndim else size for i, size in enumerate(asked))
        require(min(shape, default=0) >= -1, f"a size must not be below -1; got {asked}")
        require(shape.count(-1) <= 1, f"only one size may be -1; got {asked}")
        known = -prod(shape)
        return tuple(size if size >= 0 else x.size // max(known, 1) for size in shape)

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("Reshape", [g.dy(), g.outputs[1]], [g.dx(), f"_{g.dx()}_dims"], inherit=False)]


class ResizeLike(_View, inputs="X like", any_device="like"):
    """X in the shape of `like`."""

    def new_shape(self, *inputs: TensorType) -> Shape:
        return inputs[1].shape


class Flatten(_View):
    """X as a matrix, with the axes before `axis` as its rows."""

    axis: int = 1

    def new_shape(self, *inputs: TensorType) -> Shape:
        shape = inputs[0].shape
        require(abs(self.axis) <= len(shape), f"axis={self.axis} is out of range for the shape {shape}")
        return prod(shape[: self.axis]), prod(shape[self.axis :])


class FlattenToVec(_View):
    """X as a vector."""

    def new_shape(self, *inputs: TensorType) -> Shape:
        return (inputs[0].size,)


class _UnitAxes(_View):
    dims: tuple[int, ...]

    def unit_axes(self, ndim: int) -> set[int]:
        if not self.dims or not all(0 <= axis < ndim for axis in self.dims):
            raise Refusal(f"dims must list axes from 0 to {ndim - 1}; got {self.dims}")
        return set(self.dims)


class Squeeze(_UnitAxes):
    """X without the axes `dims`, which have the size 1."""

    def new_shape(self, *inputs: TensorType) -> Shape:
        shape = inputs[0].shape
        axes = self.unit_axes(inputs[0].ndim)
        require(all(shape[axis] == 1 for axis in axes), f"the axes {self.dims} of {shape} must have the size 1")
        return tuple(size for axis, size in enumerate(shape) if axis not in axes)

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("ExpandDims", [g.dy()], [g.dx()])]


class ExpandDims(_UnitAxes):
    """X with new axes of the size 1, at the positions `dims` of the result."""

    def new_shape(self, *inputs: TensorType) -> Shape:
        ndim = inputs[0].ndim + len(set(self.dims))
        sizes = iter(inputs[0].shape)
        axes = self.unit_axes(ndim)
        return tuple(1 if axis in axes else next(sizes) for axis in range(ndim))

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("Squeeze", [g.dy()], [g.dx()])]


class ShapeOf(Operator, name="Shape", inputs="X", outputs="shape", constant_outputs="shape", tables="X", widens=False):
    """The sizes of X along `axes`, by default all, as int64."""

    axes: tuple[int, ...] = ()

    def infer(self, x: TensorType) -> list[TensorType]:
        sizes = tuple(x.shape[resolve_axis(axis, x.ndim, "axes")] for axis in self.axes) or x.shape
        return [TensorType((len(sizes),), INT64, sizes)]

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        return []

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return []


class _Permutation(Operator, inputs="X", outputs="Y", widens=False):
    def permutation(self, ndim: int) -> Shape:
        raise NotImplementedError

    def infer(self, x: TensorType) -> list[TensorType]:
        return [TensorType(tuple(x.shape[axis] for axis in self.permutation(x.ndim)), x.dtype)]

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        return [x.transpose(self.permutation(x.ndim))]


class Transpose(_Permutation):
    """Axis i of Y is axis `axes[i]` of X. By default the axes are reversed."""

    axes: tuple[int, ...] = ()

    def check(self) -> None:
        require(sorted(self.axes) == list(range(len(self.axes))), f"axes must be a permutation; got {self.axes}")

    def permutation(self, ndim: int) -> Shape:
        require(len(self.axes) in (0, ndim), f"axes must list all {ndim} axes; got {self.axes}")
        return self.axes or tuple(reversed(range(ndim)))

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        inverse = {"axes": sorted(self.axes, key=self.axes.__getitem__)} if self.axes else {}
        return [g.op("Transpose", [g.dy()], [g.dx()], inherit=False, **inverse)]


class NCHW2NHWC(_Permutation):
    """Moves the channels from axis 1 to the last axis."""

    def permutation(self, ndim: int) -> Shape:
        require(ndim >= 3, f"X needs at least 3 dimensions; got {ndim}")
        return 0, *range(2, ndim), 1

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("NHWC2NCHW", [g.dy()], [g.dx()])]


class NHWC2NCHW(NCHW2NHWC):
    """Moves the channels from the last axis to axis 1."""

    def permutation(self, ndim: int) -> Shape:
        return tuple(map(super().permutation(ndim).index, range(ndim)))

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("NCHW2NHWC", [g.dy()], [g.dx()])]


class _Tiling(Operator):
    tiles: int = 1
    axis: int = 0

    def settings(self, ndim: int, *given: int) -> tuple[int, int]:
        """`tiles` and `axis`, from the inputs where there are any."""
        tiles = given[0] if given else self.tiles
        axis = given[1] if len(given) > 1 else self.axis
        require(tiles >= 1, f"tiles must be at least 1; got {tiles}")
        return tiles, resolve_axis(axis, ndim)

    def typed_settings(self, x: TensorType, *given: TensorType) -> tuple[int, int]:
        for port, setting in zip(("tiles", "axis"), given, strict=False):
            require_single(port, setting, INTEGERS)
        return self.settings(x.ndim, *(setting.elements[0] for setting in given))


class Tile(_Tiling, inputs="X tiles? axis?", outputs="Y", shape_inputs="tiles axis", widens=False):
    """`tiles` copies of X, joined along `axis`. Both are arguments or inputs."""

    def infer(self, x: TensorType, *given: TensorType) -> list[TensorType]:
        tiles, axis = self.typed_settings(x, *given)
        return [TensorType(resized(x.shape, axis, tiles * x.shape[axis]), x.dtype)]

    def forward(self, ctx: Context, x: Array, *given: Array) -> list[Array]:
        tiles, axis = self.settings(x.ndim, *(setting.item() for setting in given))
        one = resized(x.shape, axis, 1, x.shape[axis])
        copies = resized(x.shape, axis, tiles if x.size else 1, x.shape[axis])
        return [ctx.xp.broadcast_to(x.reshape(one), copies).reshape(ctx.outputs[0].shape)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("TileGradient", [g.dy(), *g.inputs[1:]], [g.dx()])]


class TileGradient(Backward, _Tiling, inputs="dY tiles? axis?", outputs="dX", shape_inputs="tiles axis"):
    """The sum of the `tiles` equal parts of dY along `axis`."""

    def infer(self, dy: TensorType, *given: TensorType) -> list[TensorType]:
        tiles, axis = self.typed_settings(dy, *given)
        require(dy.shape[axis] % tiles == 0, f"tiles={tiles} does not divide axis {axis} of {dy.shape}")
        return [TensorType(resized(dy.shape, axis, dy.shape[axis] // tiles), float_type(dy))]

    def forward(self, ctx: Context, dy: Array, *given: Array) -> list[Array]:
        tiles, axis = self.settings(dy.ndim, *(setting.item() for setting in given))
        if not dy.size:
            return [dy.reshape(ctx.outputs[0].shape)]
        return [dy.reshape(resized(dy.shape, axis, tiles, dy.shape[axis] // tiles)).sum(axis=axis)]
