"""Uses of every operator that can be exported. Together they vary each argument, input and output.

An input is an array, or a shape such as "n 3 h w". A shape is filled in each element type that the operator takes, and
its letters are exported both as fixed and as free sizes.
"""

from dataclasses import dataclass
from itertools import product
from typing import get_args

import numpy as np

from minifw.ops.nn.interpolation import Coordinates, Rounding
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef, TensorProto


@dataclass(frozen=True)
class Case:
    kind: str
    inputs: tuple
    outputs: int
    arguments: dict
    magnitude: float
    """Of the floats that fill a shape."""
    refused: str
    """A pattern for the error, if the export must refuse it."""
    refused_when_free: str


CASES = []


def case(kinds, *inputs, outputs=1, magnitude=1, refused="", refused_when_free="", **arguments):
    for kind in kinds.split():
        CASES.append(Case(kind, inputs, outputs, arguments, magnitude, refused, refused_when_free))


def ints(*elements, dtype="i4"):
    return np.array(elements, dtype)


def floats(*elements, dtype="f4"):
    return np.array(elements, dtype)


def net_of(inputs, outputs, *ops):
    ops = [OperatorDef(type=kind, input=reads, output=writes) for kind, reads, writes in ops]
    return NetDef(external_input=inputs.split(), external_output=outputs.split(), op=ops)


CONVS = "Conv Conv1D Conv2D Conv3D"
MAX_POOLS = "MaxPool MaxPool1D MaxPool2D MaxPool3D"
AVERAGE_POOLS = "AveragePool AveragePool1D AveragePool2D AveragePool3D"
POOLS = f"{MAX_POOLS} {AVERAGE_POOLS}"
BINARY = "Add Sub Mul Div Pow EQ NE LT LE GT GE And Or Xor"
TRANSFERS = "CopyCPUToGPU CopyGPUToCPU"

NO_EFFECT = {
    f"{CONVS} DepthwiseConv ConvTranspose": {"exhaustive_search": 1, "float16_compute": 1, "no_gradient_to_input": 1},
    "FC FCTransposed": {"float16_compute": 1},
    "AffineChannel": {"is_learnable": 1},
    "Alias": {"required_shape": [-1, 5], "least_sizes": [1, -1], "most_sizes": [-1, 9]},
    "WeightedSum": {"grad_on_w": 1},
    "Gather BatchGather": {"dense_gradient": 1, "wrap_indices": 0},
    "BatchMatMul": {"broadcast": 1},
    "Cast": {"from_type": 1},
    "Dropout": {"ratio": 0.25},
    "Branch Loop": {"key_input": 0},
    "SpatialBN": {"num_batches": 2},
    "Loop": {"empty": net_of("", "rows", ("GivenTensorIntFill", [], ["rows"]))},
    "ConvTranspose": {"fuse_relu_before_depthwise_conv": 1, "legacy_pad": 2},
    "DepthwiseConv": {"group": 4},
    "PadImage": {"dilation": 2, "dilations": [2, 2], "dilation_h": 2, "dilation_w": 2}
    | {"legacy_pad": 2, "kernel": 2, "kernels": [2, 2], "kernel_h": 2, "kernel_w": 2}
    | {"stride": 2, "strides": [2, 2], "stride_h": 2, "stride_w": 2},
    "UpsampleBilinear": {"sizes": [3, 3]},
}
"""Arguments that choose an algorithm, concern the gradient, or only decide what the operator itself refuses."""

# Elementwise operators
for shape in ("n 5", ""):
    case("Abs Erf Exp Log Negative Not Relu Sigmoid Sign Softplus Sqr Sqrt Swish Tanh", shape)
    case("Clip Elu Gelu HardSigmoid LeakyRelu Scale Selu", shape)
    case(f"Alias Copy CopyFromCPUInput EnsureCPUOutput EnsureDense Snapshot StopGradient {TRANSFERS}", shape)
case("Elu LeakyRelu Selu HardSigmoid", "n 5", alpha=-0.75)
case("Selu Scale", "n 5", scale=2.5)
case("Scale", "n 5", magnitude=1e-3, scale=1e6)
case("Scale", "n 5", magnitude=1e4, scale=1e-8)
case("HardSigmoid", "n 5", beta=0.25)
case("Gelu", "n 5", fast_gelu=1)
for bounds in ({"min": -0.5}, {"max": 0.25}, {"min": -1e6, "max": 0.5}):
    case("Clip", "n 5", **bounds)
    case("Clip", floats(-np.inf, np.inf, 0), **bounds)
case(BINARY, "n 1 4", "3 1")
case(BINARY, "n 3 4", "4", broadcast=1)
case(BINARY, "4", "1 1", broadcast=1)
case(BINARY, "n 4 4", "4", broadcast=1, axis=1)
case(BINARY, "n 4 4 4", "4 4", broadcast=1, axis_str="C")
case(BINARY, "n 4 4 4", "4", broadcast=1, axis_str="H", order="NHWC")
case("EQ NE", ints([1, 1], [2, 2]), ints(1, 2), broadcast=1, axis=0)
case("EQ NE", np.arange(16).reshape(2, 2, 2, 2) % 3, np.arange(2), broadcast=1, axis_str="H", order="NHWC")
case("Pow", "n 5", exponent=3.0)
case("Pow", floats(1000, 20000, dtype="f2"), exponent=1.0004)
case("Sum Mean Max Min", "n 3")
case("Sum Mean Max Min", "n 3", "n 3", "n 3")
case("Sum Mean", *[floats(x, dtype="f2") for x in (6e4, 6e4, -6e4)])
case("WeightedSum", "n 3", floats(2), "n 3", floats([-0.5], dtype="f8"))
case("WeightedSum", "n 3", floats(1e6), magnitude=1e-3)
case("Where", np.eye(3, dtype=bool), "3 3", "3 3")
case("Where", np.array([True, False, True]), "3 3", "3 3", broadcast_on_rows=1)
case("Cast", "n 5")
for to in ("int32", TensorProto.BOOL, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING):
    case("Cast", "n 5", magnitude=9, to=to)
case("HalfToFloat FloatToHalf", "n 5")
case("FloatToHalf", "n 5", magnitude=1e5, clip=1)
case("Dropout", "n 5", is_test=1)
case("Dropout", "n 5", outputs=2, is_test=1)
case("Dropout", "n 5", outputs=2, is_test=0, refused="is_test=0")

# Fills
case("ConstantFill", shape=[2, 3], value=1.5)
case("ConstantFill", "n 3", value=7, dtype=TensorProto.UINT8, extra_shape=[2])
case("ConstantFill", "n 3", value=b"text")
case("ConstantFill", "n 3", "1 1")
case("ConstantFill", ints(2, 3), input_as_shape=1)
case("ConstantFill", np.array(3), "1", input_as_shape=1, extra_shape=[2])
case("GivenTensorFill", shape=[2], values=[1, 2], dtype=TensorProto.INT32)
for name, values in {
    "": [0.5, 1, 2, 3, 4, 5],
    "Double": [0.5, 1, 2, 3, 4, 5],
    "Bool": [1, 0, 0, 1, 1, 0],
    "Int": range(6),
    "Int64": range(2**40, 2**40 + 6),
    "String": [b"a", b"", b"bc", b"d", b"e", b"f"],
    "ByteStringToUInt8": [b"abcdef"],
}.items():
    case(f"GivenTensor{name}Fill", shape=[2, 3], values=list(values))
    case(f"GivenTensor{name}Fill", floats(1, 1), extra_shape=[3], values=list(values))
    case(f"GivenTensor{name}Fill", ints(3, 2), input_as_shape=1, values=list(values))
case("GivenTensorFill", shape=[10, 10], values=np.arange(100.0))

# Windows
FIXED_SIZE = r"legacy_pad=2.*fixed size"
WINDOWS = [
    {"kernels": [3, 3], "stride": 2, "pad": 1},
    {"kernel_h": 3, "kernel_w": 3, "strides": [1, 2], "pads": [0, 1, 2, 0]},
    {"kernel": 3, "stride_h": 2, "stride_w": 3, "pad_t": 1, "pad_l": 1, "pad_b": 2, "pad_r": 2},
    {"kernel": 3, "legacy_pad": 1},
    {"kernel": 3, "legacy_pad": 2},
]
DILATED = [
    {"kernel": 3, "dilation": 2},
    {"kernel": 3, "dilations": [1, 2]},
    {"kernel": 3, "dilation_h": 3, "dilation_w": 2},
    {"kernel": 3, "dilation": 2, "legacy_pad": 2},
]
for window in WINDOWS + DILATED:
    case(CONVS, "n 4 h w", "2 4 3 3", "2", **window)
    case("DepthwiseConv ConvTranspose", "n 4 h w", "4 1 3 3", **window)
    case("Im2Col", "n 2 h w", **window)
for window in WINDOWS:
    case(POOLS, "n 2 h w", **window)
    case(AVERAGE_POOLS, "n 2 h w", count_include_pad=1, **window)
COLUMNS = ["4 4", "8 3", "5 3", "6 5", "8 7", "4 3", "6 3", "2 3", "8 7"]
for window, columns in zip(WINDOWS + DILATED, COLUMNS, strict=True):
    case("Col2Im", f"n 18 {columns}", "n 2 8 7", **window)
case(f"{CONVS} DepthwiseConv", "n 4 h w", "4 1 3 3", "4", kernel=3, group=4, fuse_relu_before_depthwise_conv=1)
case(f"{CONVS} DepthwiseConv ConvTranspose", "n h w 4", "4 3 2 1", kernels=[3, 2], group=4, order="NHWC")
case("DepthwiseConv", "n 4 h w", "8 1 3 3", kernel=3)
case("Conv", "n h 2", "3 2 2", kernel=2, order="NHWC")
case("Conv ConvTranspose", "n 2 3 h w", "2 2 2 2 2", kernel=2, pads=[1, 0, 1, 0, 1, 1])
case("Conv", ints([[-3, 4, 5]], dtype="i1"), ints([[2, -7]], [[1, 1]], dtype="i1"), ints(9, -9), kernel=2, pad=1)
for kinds, weights in {f"{CONVS} DepthwiseConv": ["1 1 2 2"], POOLS: []}.items():
    case(kinds, "n 1 h w", *weights, kernel=2, stride=2, legacy_pad=2)
case("Conv", "n 1 h w", "1 1 2 2", kernel=2, stride=3, legacy_pad=2)
case("AveragePool", "n 1 h w", kernel=2, stride=3, legacy_pad=2)
case("MaxPool", "n 1 h w", kernel=2, stride=3, legacy_pad=2, refused_when_free=FIXED_SIZE)
for order, images in {"NCHW": "n 1 h w", "NHWC": "n h w 1"}.items():
    cropping = {"kernel": 1, "stride": 4, "legacy_pad": 2, "order": order, "refused_when_free": FIXED_SIZE}
    case("Conv", images, "2 1 1 1", **cropping)
    case("MaxPool AveragePool Im2Col", images, **cropping)
    case("Col2Im", images.replace("h w", "2 2"), images.replace("h w", "8 7"), **cropping | {"refused_when_free": ""})
dilated = {"kernel": 2, "stride": 2, "dilation": 2, "legacy_pad": 2, "refused_when_free": FIXED_SIZE}
case("Conv", "n 1 h w", "1 1 2 2", **dilated)
rounding_up = {"kernel": 3, "stride": 2, "pad": 1, "legacy_pad": 3}
case(POOLS, "n 2 h w", **rounding_up)
case("MaxPool", "n 2 5 w", kernel=2, stride=2, pad=1, legacy_pad=3)
case(AVERAGE_POOLS, "n 2 h w", count_include_pad=1, **rounding_up)
case(f"{CONVS} DepthwiseConv", "n 1 h w", "1 1 3 3", **rounding_up)
for pad in (0, 1, 3):
    case("Im2Col", "n 2 h w", kernel=2, stride=3, pad=pad, legacy_pad=3)
case("Col2Im", "n 18 5 4", "n 2 8 7", **rounding_up)
case(POOLS, "n h w 2", global_pooling=1, order="NHWC")
case("MaxPool AveragePool Im2Col", "n h 2", kernel=2, order="NHWC")
case("MaxPool AveragePool Im2Col", "n 2 3 h w", kernel=2)
case("Col2Im", "n 3 2 8", "n 4 3 2", kernel=2, order="NHWC")
case("Col2Im", "n 4 3", "n 2 4", kernel=2)
for adjustment in ({"adj": 1}, {"adjs": [0, 1]}, {"adj_h": 1, "adj_w": 2}, {"adj": 2, "pads": [1, 0, 0, 1]}):
    case("ConvTranspose", "n 2 h w", "2 3 3 3", "3", kernel=3, stride=2, **adjustment)
case("ConvTranspose", "n h w 2", "2 3 3 3", kernel=3, adj=1, order="NHWC")

# Padding and resizing
for mode, (order, images) in product(("constant", "reflect", "edge"), {"NCHW": "n 2 h w", "NHWC": "n h w 2"}.items()):
    for pads in ([1, 2, 0, 3], [-1, -2, 0, -1], [-3, 5, 5, -3]):
        case("PadImage", images, pads=pads, mode=mode, order=order)
case("PadImage", "n 2 h", pad=2, value=1.5)
case("PadImage", "n 2 h w", pad_t=1, pad_l=-2, pad_b=-1, pad_r=2)
case("ResizeNearest UpsampleBilinear", "n 2 h w", height_scale=2.0, width_scale=1.5)
case("ResizeNearest", "n h w 2", height_scale=0.5, width_scale=3.0, order="NHWC")
case("ResizeNearest", "n 2 h w", floats(2, 0.75))
for coordinates in [name for name in get_args(Coordinates) if not name.startswith("tf_")]:
    case("Resize UpsampleBilinear", "n 2 h w", scales=[1.75, 0.875], coordinates=coordinates)
    case("Resize", "n 2 h w", sizes=[1, 9], coordinates=coordinates)
for rounding in get_args(Rounding):
    nearest = {"mode": "nearest", "coordinates": "asymmetric", "rounding": rounding}
    case("Resize UpsampleBilinear", "n 2 h w", scales=[4.0, 2.0], **nearest)

# Layers
for kind, (w, kept_w) in {"FC": ("5 12", "1 5 12"), "FCTransposed": ("12 5", "3 4 5")}.items():
    case(kind, "n 3 4", w, "5")
    case(kind, "3 4", w, "5", axis=0)
    case(kind, "n h 12", w, "5", axis=-1)
    case(kind, "n h 3 4", kept_w, "5", axis=2, axis_w=2)
case("MatMul", "n 2 3", "3 2 4", axis_b=2)
case("MatMul", "2 3 4", "5 6", axis_a=-1, trans_a=1, trans_b=1)
case("MatMul", "n 4", "4 6", "n 2 3")
case("BatchMatMul", "n 3 4", "n 4 2")
case("BatchMatMul", "n 1 4 3", "5 2 4", trans_a=1, trans_b=1, broadcast=1)
for a, b in [("4", "4"), ("4", "n 3 4"), ("n 4 3", "4")]:
    case("BatchMatMul", a, b, trans_a=1, trans_b=1)
STATISTICS = [floats(1, 2, 3), floats(0, 1, -1), floats(0.5, 0, -2), floats(1, 0.25, 4)]
for images, order in [("n 3 h w", "NCHW"), ("n h w 3", "NHWC"), ("n 3", "NCHW"), ("n h 3", "NHWC")]:
    case("SpatialBN", images, *STATISTICS, is_test=1, epsilon=0.5, order=order)
    case("AffineChannel", images, "3", "3", order=order)
    case("PRelu", images, "3", order=order)
    for outputs in (1, 2):
        case("LRN", images, outputs=outputs, size=3, alpha=2.0, beta=0.5, bias=1.5, order=order)
    for outputs in (1, 3):
        case("InstanceNorm", images, "3", "3", outputs=outputs, epsilon=0.5, order=order)
        case("GroupNorm", images.replace("3", "6"), "6", "6", outputs=outputs, epsilon=0.5, group=2, order=order)
    case("ChannelShuffle", images.replace("3", "6"), group=2, order=order)
case("SpatialBN", "n 3", *STATISTICS, *STATISTICS[:2], outputs=5, is_test=0, num_batches=2, refused="is_test=0")
case("SpatialBN", "n h 3", *STATISTICS, outputs=5, is_test=0, biased_variance=1, momentum=0.25, order="NHWC")
case("LRN", "n 2 h w", outputs=2, size=7, alpha=2.0, beta=0.5)
case("PRelu", "", "1")
case("PRelu", "n 3 h", "1 1")
case("LayerNorm", "n h w", outputs=3)
case("LayerNorm", "n h 4", outputs=3, axis=-1, epsilon=0.5)
case("LayerNorm", "n 3 4", "12", "3 4", outputs=3, elementwise_affine=1)
case("LayerNorm", "3 4", outputs=3, axis=0, magnitude=300)
BEYOND_FLOAT32 = 1e9 + np.arange(12.0).reshape(1, 2, 6) ** 2
case("LayerNorm", BEYOND_FLOAT32, outputs=3)
case("GroupNorm", BEYOND_FLOAT32, np.ones(2), np.ones(2), group=1)

# Reductions
OVER_AXES = "ReduceSum ReduceMean ReduceMax ReduceMin"
OVER_ENDS = "ReduceFrontSum ReduceFrontMean ReduceBackSum ReduceBackMean"
for shape in ("n 3 h", ""):
    case(f"{OVER_AXES} SumElements SumSqrElements AveragedLoss", shape)
    case("SquaredL2Distance", shape, shape)
case(OVER_AXES, "n 3 h", axes=[-1, 0], keepdims=0)
case("ReduceMean AveragedLoss", "3 0")
case("SumElements SumSqrElements", "n h w", average=1, magnitude=150)
case("SquaredL2Distance", floats([300], dtype="f2"), floats([0], dtype="f2"))
for count in (0, 1, 2):
    case(OVER_ENDS, "n 3 h", num_reduce_dim=count)
case(OVER_ENDS, "4 h 4", ints(0, 1, 7, 20), num_reduce_dim=2)
case(OVER_ENDS, "2 2 2", ints([0, 1], [2, 1], dtype="i8"))
case("ReduceBackSum ReduceBackMean", floats([1, 2, np.nan], [3, np.inf, 0]), ints(2, 1))
case("ArgMax ArgMin", "n 3 h")
case("ArgMax ArgMin", "n 3 h", axis=1, keepdims=0)
for axis in (0, 1, -1):
    case("Softmax LogSoftmax", "n 3 h", axis=axis)

# Movement
case("Shape Flatten FlattenToVec Transpose NCHW2NHWC NHWC2NCHW", "n 3 h w")
case("Shape FlattenToVec Transpose", "")
case("Shape", "n 3 h", axes=[-1, 0])
for axis in (0, -1, 3):
    case("Flatten", "n 3 h", axis=axis)
case("Transpose", "n 3 h", axes=[1, 2, 0])
case("ResizeLike", "n 6", "3 n 2")
case("Reshape", "n 3 4", outputs=2, shape=[0, -1, 2])
case("Reshape", "3 0", outputs=2, shape=[0, 5])
case("Reshape", "n 3 4", ints(-1, 6), outputs=2)
case("Reshape", "n 3 4", np.array(-1), outputs=2)
case("Squeeze ExpandDims", "1 n 1", dims=[2, 0, 2])
case("Concat", "n 2 h", "n w h", outputs=2)
case("Concat", "n 2 2 3", "n 2 2 3", outputs=2, order="NHWC")
case("Concat", "n h", "n h", "n h", outputs=2, axis=-1, add_axis=1)
case("Split", "n 4 h", outputs=2)
case("Split", "n 4 h 4", outputs=2, split=[1, 3], order="NHWC")
case("Split", "n h 3", outputs=3, axis=-1, add_axis=1)
case("Split", "n 4", ints(3, 0, 1), outputs=3)
case("Split", "n 4", np.array(4))
case("Slice", "n h")
case("Slice", "n h w", starts=[0, 1], ends=[-1, -3])
case("Slice", "n h", ints(0, -4), ints(-1, -1))
case("Slice", "h 2", np.array(1), np.array(-2))
case("Gather BatchGather", "h w 2", ints([0, 2], [1, 1]))
case("Gather BatchGather", "n 2 h", ints(-1, 3, dtype="i8"), axis=-1)
case("Gather BatchGather", "2 h 3", ints([1, 2], [0, 4], dtype="u1"), axis=1, match_outer=1)
case("Gather", "2 3 h", ints([1, 2, -1], [0, 4, 0]), axis=2, match_outer=1)
case("Gather", "h 3", np.array(2), match_outer=1)
case("Tile", "n 3", tiles=2, axis=-1)
case("Tile", "n 3", ints(3), axis=1)
case("Tile", "n 3", ints(3), np.array(1))
case("Tile", "n 3", ints(2, 3), per_axis=1)
case("Shape", "n 3 h w", start=1, end=-1)
case("Size", "n 3 h")
case("Alias", "n 3", required_shape=[-1, 3])
case("Alias", "2 n", required_shape=[-1, -1], most_sizes=[2])
case("Reshape", "3 0", outputs=2, shape=[0, 0, 2], allowzero=0)
case("Reshape", "3 0", outputs=2, shape=[0, 5], allowzero=1)
case("Squeeze ExpandDims", "1 n 1", ints(-1, 0))
case("Squeeze", "1 3 1", all_dims=1)
case("Split", "n 7", outputs=3, shorter_last=1)
case("StridedSlice", "n h w", ints(1, -1), ints(99, -99), ints(1, -1), ints(2, -1))
case("Expand", "n 1 h", ints(2, -1, 3, 1))
case("Range", np.array(5))
case("Range", np.array(2, "i2"), np.array(5, "i2"))
case("Range", floats(1), floats(-1), floats(-0.25))
case("BatchMatMul", "4", "4", keepdims=0)

# Sequences
for kind, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
    count = {"RNN": 1, "GRU": 2, "LSTM": 3}[kind]
    one_way = "h 2 3", f"1 {2 * gates} 3", f"1 {2 * gates} 2"
    both_ways = "4 2 3", f"2 {2 * gates} 3", f"2 {2 * gates} 2", f"2 {4 * gates}", ints(4, 2), "2 2 2"
    cell = ["2 2 2", "2 6"] * (kind == "LSTM")
    case(kind, *both_ways, *cell, outputs=2 + (kind == "LSTM"), direction="bidirectional")
    case(kind, *one_way, "1 2 2", given=["initial_h"], direction="reverse", clip=0.5)
    case(
        kind,
        *one_way,
        activations=["HardSigmoid", "Tanh", "Tanh"][:count],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    )
case("GRU", "h n 3", "1 6 3", "1 6 2", "1 12", linear_before_reset=1)
case("LSTM", "h n 3", "1 8 3", "1 8 2", input_forget=1)
BRANCHES = {"then_net": net_of("a b", "y a", ("Sub", "ab", "y")), "else_net": net_of("a b", "b y", ("Add", "ab", "y"))}
for condition in (np.array(True), np.array([False])):
    case("Branch", condition, "n 3", "n 3", outputs=2, **BRANCHES)
BODY = net_of("i c h x", "c g h", ("Sub", "xh", "g"))
case("Loop", np.array(3), np.array(True), "n 3", "n 3", outputs=2, body=BODY, carried=1)
