"""Caffe2's smaller losses, statistics, masks and checks."""

from math import prod

import numpy as np

from helpers.whole_nets.arithmetic import end_reduction, some_axes, unary
from helpers.whole_nets.families import adds
from helpers.whole_nets.mathematics import times_mask
from helpers.whole_nets.movement import any_axis, mixed_in


@adds("ChannelStats ChannelBackpropStats BatchMoments")
def channel_statistics(b, kind):
    x = b.x(2, 3, 4)
    channels = b.shape(x)[1]
    others = [b.floats(channels), b.positive(channels), b.like(x)] if kind == "ChannelBackpropStats" else []
    return b.add(kind, [x, *others], 2)


@adds("Rsqrt Cube Cbrt ReplaceNaN ReluN ThresholdedRelu Logit Mish NegateGradient AliasWithName")
def of_elements(b, kind):
    return unary(b, kind)


@adds("Glu")
def gated(b, kind):
    x = b.x(2, 3, 4)
    axis = any_axis(b, x)
    return b.add(kind, [b.add("Concat", [x, b.like(x)], 2, axis=axis)], dim=axis)


@adds("DotProduct CosineSimilarity L1Distance")
def row_comparison(b, kind):
    x = b.x(1, 2, 3, 4)
    return b.add(kind, [x, b.like(x)])


def fractions(b, shape):
    return b.drawn(lambda: b.rng.random(shape))


@adds("CrossEntropy WeightedSigmoidCrossEntropyWithLogits MakeTwoClass Perplexity")
def of_probabilities(b, kind):
    x = b.x(1) if kind == "Perplexity" else b.x(2, 3)
    if kind.startswith("Weighted"):
        return b.add(kind, [x, fractions(b, b.shape(x)), b.like(x)])
    return b.add(kind, [b.add("Sigmoid", [x]), *([fractions(b, b.shape(x))] if kind == "CrossEntropy" else [])])


@adds("SpatialSoftmaxWithLoss")
def pixel_loss(b, kind):
    x = b.x(4)
    n, classes, h, w = b.shape(x)
    weight = [b.positive(n, h, w)] if b.chance(0.5) else []
    outputs = [b.name(), b.name()]
    b.add(kind, [x, b.indices(classes, n, h, w, least=-1), *weight], outputs, scale=b.pick(1.0, 0.5))
    return outputs[1]


@adds("MarginRankingCriterion CosineEmbeddingCriterion")
def margin(b, kind):
    x = b.x(1, 2)
    shape = b.shape(x)
    other = [b.like(x)] if kind == "MarginRankingCriterion" else []
    return b.add(kind, [x, *other, b.drawn(lambda: b.rng.choice([-1, 1], shape), "i4")], margin=0.25)


@adds("MultiClassAccuracy")
def class_accuracy(b, kind):
    x = b.x(2)
    rows, classes = b.shape(x)
    return b.add("Mul", [x, b.add("StopGradient", [b.add(kind, [x, b.indices(classes, rows)], 2)])])


@adds("Normalize NormalizeL1 LpNorm Moments ReduceTailSum RowwiseMax ColwiseMax")
def measure(b, kind):
    x = b.x(3) if "wise" in kind else b.x(2, 3, 4)
    if kind == "Moments":
        return b.add(kind, [x], 2, axes=some_axes(b, x), keepdims=b.pick(0, 1))
    if kind == "LpNorm":
        return b.add(kind, [x], p=b.pick(1, 2), average=b.pick(0, 1))
    return b.add(kind, [x], **({"axis": any_axis(b, x)} if "Normalize" in kind else {}))


@adds("ReduceFrontMax ReduceBackMax")
def end_maximum(b, kind):
    return end_reduction(b, kind)


@adds("ElementwiseLinear RowMul SquareRootDivide SumReduceLike ReduceFrontWeightedSum")
def scaling(b, kind):
    x = b.x(2, 3)
    rows, *others = b.shape(x)
    if kind == "ElementwiseLinear":
        return b.add(kind, [x, b.weight(prod(others)), b.weight(prod(others))])
    if kind == "SumReduceLike":
        return b.add(kind, [x, b.floats(rows)], axis=0)
    return b.add(kind, [x, b.positive(rows) if kind == "SquareRootDivide" else b.floats(rows)])


@adds("SumInt SumElementsInt")
def of_integers(b, kind):
    x = b.x()
    shape = b.shape(x)
    terms = [b.drawn(lambda: b.rng.integers(-2, 3, shape), "i4") for _ in range(2 if kind == "SumInt" else 1)]
    return times_mask(b, x, b.add(kind, terms))


@adds("DiagonalFill RangeFill Float16ConstantFill Float16UniformFill UniqueUniformFill GivenTensorInt16Fill")
def fill(b, kind):
    x = b.x(2)
    size = prod(b.shape(x))
    arguments = {
        "DiagonalFill": {"value": 0.3},
        "Float16ConstantFill": {"value": 0.3},
        "UniqueUniformFill": {"min": -3, "max": size},
        "GivenTensorInt16Fill": {"values": [i % 7 - 3 for i in range(size)]},
    }
    return mixed_in(b, x, b.add(kind, [], shape=b.shape(x), **arguments.get(kind, {})))


@adds("WeightedSample")
def weighted_sample(b, kind):
    x = b.x(2)
    return b.add("BatchGather", [x, b.add(kind, [b.positive(*b.shape(x))])], match_outer=1)


@adds("BatchOneHot BatchBucketOneHot SegmentOneHot Bucketize")
def encoding(b, kind):
    x = b.x(2)
    rows, columns = b.shape(x)
    if kind == "Bucketize":
        return times_mask(b, x, b.add(kind, [x], boundaries=[-1.0, 0.0, 0.5]))
    if kind == "SegmentOneHot":
        inputs = [b.constant([2] * rows, "i4"), b.indices(columns, 2 * rows), b.constant(columns, "i8")]
        return mixed_in(b, x, b.add(kind, inputs))
    lengths = b.constant([2] * columns, "i4")
    if kind == "BatchBucketOneHot":
        return b.add(
            "Mul", [b.add("Tile", [x], tiles=3, axis=1), b.add(kind, [x, lengths, b.constant([-1, 1] * columns)])]
        )
    inputs = [
        b.drawn(lambda: b.rng.integers(3, size=(rows, columns)), "i8"),
        lengths,
        b.constant([0, 2] * columns, "i8"),
    ]
    return times_mask(b, b.add("Tile", [x], tiles=2, axis=1), b.add(kind, inputs))


@adds("BooleanMask BooleanUnmask Conditional")
def by_rows(b, kind):
    x = b.x(1, 2, 3)
    is_even = np.arange(b.shape(x)[0]) % 2 == 0
    even = b.constant(is_even, "?")
    if kind == "Conditional":
        return b.add(kind, [even, x, b.like(x)])
    y = b.add("BooleanMask", [x, even])
    if kind == "BooleanMask":
        return y
    return b.add(kind, [even, y, b.constant(~is_even, "?"), b.floats((~is_even).sum(), *b.shape(x)[1:])])


@adds("SequenceMask")
def sequence_mask(b, kind):
    x = b.x(2, 3)
    rows = b.shape(x)[0]
    mode = b.pick("sequence", "window", "upper", "lowerdiag")
    positions = [b.drawn(lambda: b.rng.integers(5, size=rows), "i4")] if mode in ("sequence", "window") else []
    return b.add(kind, [x, *positions], mode=mode, radius=1, fill_val=b.pick(None, -0.5))


@adds("PackSegments UnpackSegments")
def packing(b, kind):
    x = b.x(1, 2, 3)
    rows = b.shape(x)[0]
    lengths = b.constant([rows // 3, 0, rows - rows // 3], "i4")
    y = b.add("PackSegments", [lengths, x])
    return y if kind == "PackSegments" else b.add(kind, [lengths, b.add("Negative", [y])])


@adds("ScatterAssign Scatter")
def assignment(b, kind):
    x = b.x(2)
    rows, columns = b.shape(x)
    if kind == "Scatter":
        return b.add(kind, [x, b.indices(columns, rows, 2), b.floats(rows, 2)])
    table = b.add("Negative", [x])
    return b.add(kind, [table, b.indices(rows, 3), b.floats(3, columns)], [table])


@adds("NumpyTile PrependDim MergeDim DepthConcat DepthSplit SpaceToBatch BatchToSpace")
def movement(b, kind):
    x = b.x(4)
    if kind == "NumpyTile":
        return b.add(kind, [x, b.constant([1, 2, 1, 1], "i8")])
    if kind == "PrependDim":
        return b.add(kind, [x], dim_size=b.pick(1, b.shape(x)[0]))
    if kind == "MergeDim":
        return b.add(kind, [x])
    if "Depth" in kind:
        y = b.add("DepthConcat", [x, b.like(x)], 2)
        return y if kind == "DepthConcat" else b.add(kind, [y], 2)
    pads = {"pad_t": b.shape(x)[2] % 2, "pad_r": b.shape(x)[3] % 2}
    y = b.add("SpaceToBatch", [x], **pads)
    return y if kind == "SpaceToBatch" else b.add(kind, [b.add("Negative", [y])], **pads)


@adds("NanCheck EnforceFinite Assert Free")
def check(b, kind):
    x = b.x()
    other = b.add("Negative", [b.positive(*b.shape(x))], pooled=False)
    factor = b.add(kind if kind == "NanCheck" else "Abs", [other], pooled=kind != "NanCheck")
    if kind == "NanCheck":  # which would refuse the gradients that other readers of its result may give
        factor = b.add("StopGradient", [factor])
    y = b.add("Mul", [x, factor])
    if kind == "Free":
        spare = b.add("Negative", [x], pooled=False)
        b.add(kind, [spare], [spare])
    elif kind != "NanCheck":
        b.add(kind, [b.add("LT", [other, b.constant(0)]) if kind == "Assert" else other], 0)
    return y


@adds("CreateCounter CountDown ResetCounter RetrieveCount CheckCounterDone")
def counting(b, kind):
    """From 0, each but CountUp tells the same when it is run again."""
    x = b.x()
    told = b.add("CountUp" if kind == "CreateCounter" else kind, [b.add("CreateCounter", [])])
    return b.add("Add", [x, b.as_float(b.add("CopyFromCPUInput", [told]))])


@adds("SmoothL1Loss SigmoidCrossEntropyLoss")
def detection_loss(b, kind):
    x = b.x(1, 2, 3, 4)
    shape = b.shape(x)
    if kind == "SmoothL1Loss":
        return b.add(kind, [x, b.like(x), b.positive(*shape), b.positive(*shape)], beta=0.5)
    return b.add(kind, [x, b.indices(2, *shape, least=-1)], normalize=b.pick(0, 1))


@adds("IsMemberOf")
def membership(b, kind):
    x = b.x()
    shape = b.shape(x)
    return times_mask(b, x, b.add(kind, [b.drawn(lambda: b.rng.integers(4, size=shape), "i4")], value=[0, 3]))


@adds("ScaleBlobs")
def scaled_together(b, kind):
    x = b.x()
    return b.add(kind, [x, b.like(x)], 2, scale=0.3)


@adds("HasElements")
def has_elements(b, kind):
    x = b.x()
    return times_mask(b, x, b.add(kind, [x]))
