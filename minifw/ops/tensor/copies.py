"""Operators that pass a tensor on: under another name, on another device or in another element type. Free drops it.

Values never change, so a copy is the identity. The traits say on which device each side lies.
"""

from operator import ge, le
from typing import ClassVar

import numpy as np

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker, GradientSlice
from minifw.ops.schema import Operator
from minifw.ops.tensor.element_types import named_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.proto.declarations import as_dims
from minifw.refusals import Refusal, require
from minifw.tensor_types import FLOAT16, FLOAT32, OPAQUE, STRING, Array, DType, TensorType

_LARGEST_HALF = 65504


class _Identity(Operator, inputs="X", outputs="Y", in_place="X:Y", widens=False):
    def infer(self, x: TensorType, *_: TensorType) -> list[TensorType]:
        return [x]

    def forward(self, ctx: Context, x: Array, *_: Array) -> list[Array]:
        return [x]


class _Transparent(_Identity, rows="X"):
    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        g.input_gradients[0] = g.output_gradients[0]
        return []


class Alias(_Transparent):
    """Another name for the value that X has now.

    It refuses an X without the `required_shape`, in which -1 stands for any size. That guards an input of an imported
    model, in a form that Caffe2 can run too. `least_sizes` and `most_sizes` bound the sizes likewise.
    """

    required_shape: tuple[int, ...] | None = None
    least_sizes: tuple[int, ...] = ()
    most_sizes: tuple[int, ...] = ()

    def infer(self, x: TensorType, *_: TensorType) -> list[TensorType]:
        if self.required_shape is None:
            return [x]
        wanted = as_dims(self.required_shape)
        name = self.definition.input[0]
        problem = f"the model takes {name!r} in the shape {wanted}; got {x.shape}"
        require(x.ndim == len(wanted), problem)
        freed = tuple(size if size == given else None for size, given in zip(wanted, x.shape, strict=True))
        advice = f"export it with free sizes, or load it with input_shapes={ ({name: freed}) } (or --shape)"
        require(freed == wanted, f"{problem}. If it is right at other sizes too, {advice}")
        for word, bounds, holds in (("least", self.least_sizes, ge), ("most", self.most_sizes, le)):
            for axis, (bound, size) in enumerate(zip(as_dims(bounds), x.shape, strict=False)):
                rule = f"the model takes {name!r} with at {word} {bound} along axis {axis}"
                require(bound is None or holds(size, bound), f"{rule}; got {x.shape}")
        return [x]


class StopGradient(_Identity):
    """Y = X, and no gradient flows back through it."""

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return []


class ZeroGradient(Operator, inputs="X", any_device="X", effect=True):
    """Does nothing, but gives X a gradient of zeros, for an operator that needs one for each of its outputs."""

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        return []

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("ConstantFill", [g.x()], [g.dx()], inherit=False, value=0.0)]


class NegateGradient(_Identity):
    """Y = X, and the gradient changes its sign on the way back."""

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("Negative", [g.dy()], [g.dx()])]


class AliasWithName(_Transparent):
    """Y = X. Models that were traced in PyTorch mark their inputs and outputs with it."""


class EnsureDense(_Transparent):
    """Y = X, and a sparse gradient of Y becomes a dense one of X."""

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        if isinstance(dy := g.output_gradients[0], GradientSlice):
            return [g.op("SparseToDense", [*dy, g.inputs[0]], [g.dx()])]
        return super().gradient(g)


class _Transfer(_Identity):
    def copy_back(self, g: GradientMaker, kind: str, *like: str) -> list[OperatorDef]:
        """Copy a gradient, or both parts of a sparse one."""
        if isinstance(dy := g.output_gradients[0], GradientSlice):
            g.input_gradients[0] = dx = GradientSlice(*(f"{g.inputs[0]}_grad_{part}" for part in dy._fields))
            return [g.op(kind, [source, *like], [target]) for source, target in zip(dy, dx, strict=True)]
        return [g.op(kind, [g.dy(), *like], [g.dx()])]


class Copy(_Transfer, any_device="X"):
    """Y = X, on the operator's device."""

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return self.copy_back(g, "CopyOnDeviceLike", g.inputs[0])


class Snapshot(_Transfer, any_device="X", opaque_inputs="X"):
    """A copy of any blob that is about to be overwritten. Unlike Copy's, its gradient does not read X."""

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return self.copy_back(g, "Alias")


class Free(Operator, inputs="X+", outputs="Y+", in_place="X:Y", opaque_inputs="X", any_device="X", effect=True):
    """Lets go of what each of its blobs holds. They are no tensors afterwards, until they are written again."""

    def check(self) -> None:
        inputs = list(self.definition.input)
        outputs = list(self.definition.output)
        require(inputs == outputs, f"its outputs must be its inputs {inputs}; got {outputs}")

    def infer(self, *xs: TensorType) -> list[TensorType]:
        return [OPAQUE] * len(xs)

    def forward(self, ctx: Context, *xs: Array) -> list[bytes]:
        return [f"{name} was freed".encode() for name in self.definition.output]


class CopyFromCPUInput(_Identity, host="X"):
    """Y = X, from the CPU to the operator's device."""


class EnsureCPUOutput(_Identity, any_device="X", host="Y"):
    """Y = X, on the CPU."""


class CopyOnDeviceLike(_Identity, inputs="X like", any_device="X like"):
    """Y = X, on the operator's device. It is the gradient of Copy, with `like` as what was copied."""


class CopyCPUToGPU(_Transfer, host="X", gpu_only=True):
    """Y = X, from the CPU to the operator's GPU."""

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return self.copy_back(g, "CopyGPUToCPU")


class CopyGPUToCPU(_Transfer, host="Y", gpu_only=True):
    """Y = X, from the operator's GPU to the CPU."""

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return self.copy_back(g, "CopyCPUToGPU")


class Cast(Operator, inputs="X", outputs="Y", in_place="X:Y"):
    """X in the element type `to`, a DataType or its name. Floats round towards zero to become integers.

    As strings, floats have six decimals. The gradient needs X's type as `from_type`, and there is none unless that
    is a float's.
    """

    to: int | str = 1
    from_type: int | str | None = None

    def infer(self, x: TensorType) -> list[TensorType]:
        dtype = named_type("to", self.to)
        if x.dtype == STRING and dtype != STRING:
            raise Refusal(f"it does not convert from strings; got {x} and to={self.to!r}")
        return [TensorType(x.shape, dtype)]

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        dtype = ctx.outputs[0].dtype
        if dtype == STRING and x.dtype != STRING:
            require(ctx.xp is np, "strings cannot be on a GPU")
            return [np.char.mod(b"%f" if x.dtype.kind == "f" else b"%d", x).astype(STRING)]
        return [x.astype(dtype)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        require(self.from_type is not None, "its gradient needs the argument 'from_type', the type of X")
        if self.from_type is not None and named_type("from_type", self.from_type).kind != "f":
            return []
        return [g.op("Cast", [g.dy()], [g.dx()], to=self.from_type, from_type=self.to)]


class _Precision(_Identity):
    source: ClassVar[DType]
    target: ClassVar[DType]
    inverse: ClassVar[str]

    def infer(self, x: TensorType, *_: TensorType) -> list[TensorType]:
        if x.dtype != self.source:
            raise Refusal(f"X must be {self.source}; got {x}")
        return [TensorType(x.shape, self.target)]

    def forward(self, ctx: Context, x: Array, *_: Array) -> list[Array]:
        return [x.astype(self.target)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op(self.inverse, [g.dy()], [g.dx()])]


class HalfToFloat(_Precision):
    """float16 X as float32."""

    source = FLOAT16
    target = FLOAT32
    inverse = "FloatToHalf"


class FloatToHalf(_Precision):
    """float32 X as float16. With `clip`, what would overflow becomes the largest float16 of its sign."""

    source = FLOAT32
    target = FLOAT16
    inverse = "HalfToFloat"
    clip: bool = False

    def forward(self, ctx: Context, x: Array, *_: Array) -> list[Array]:
        if self.clip:
            x = ctx.xp.minimum(ctx.xp.maximum(x, -_LARGEST_HALF), _LARGEST_HALF)
        return super().forward(ctx, x)
