"""The Int8 family. Its cases share one file, in which a blob with a `quantization` is an Int8 blob."""

import collections

import numpy as np
from caffe2.python import core, workspace

from caffe2_cases.inputs import f32, i64, rand, rng
from caffe2_cases.recorder import JOBS

Blob = collections.namedtuple("Blob", "data scale zero_point")
NHWC = {"order": "NHWC"}
PROBABILITIES = {"Y_scale": 1 / 256, "Y_zero_point": 0}


def blob(*shape, like=None):
    data = rng.randint(0, 256, shape).astype(np.uint8)
    if like:
        return like._replace(data=data)
    return Blob(data, float(np.float32(rng.uniform(0.01, 0.05))), int(rng.randint(100, 156)))


def every_byte():
    return blob(1)._replace(data=np.arange(256, dtype=np.uint8).reshape(2, 128))


def kept(x):
    return {"Y_scale": x.scale, "Y_zero_point": x.zero_point}


def stated(scale):
    return {"Y_scale": float(scale), "Y_zero_point": int(rng.randint(60, 160))}


def feed(name, x):
    """Caffe2 makes an Int8 blob only with an operator."""
    if not isinstance(x, Blob):
        return workspace.FeedBlob(name, x)
    are_bytes = x.data.dtype == np.uint8
    kind = "Int8GivenTensorFill" if are_bytes else "Int8GivenIntTensorFill"
    values = x.data.tobytes() if are_bytes else x.data
    return workspace.RunOperatorOnce(
        core.CreateOperator(kind, [], [name], shape=x.data.shape, values=values, **kept(x))
    )


def described(role, name, x):
    if not isinstance(x, tuple):
        return {f"{role}/{name}": x}
    return {f"{role}/{name}": x[0], f"quantization/{name}": np.array(x[1:])}


def case(kind, note, inputs, outputs=("Y",), **args):
    inputs = inputs if isinstance(inputs, dict) else {"X": inputs}
    op = core.CreateOperator(kind, list(inputs), list(outputs), **args)

    def job():
        row = {"op": str(op)}
        for name, x in inputs.items():
            feed(name, x)
            row.update(described("in", name, x))
        workspace.RunOperatorOnce(op)
        for name in outputs:
            row.update(described("out", name, workspace.C.fetch_blob(name)))
        return row

    JOBS.append(("int8", f"{kind}: {note}", job))


def layer(kind, note, x, w, filters, terms, ratio=None, **args):
    """By default few results saturate."""
    ratio = ratio or rng.uniform(0.008, 0.012) / terms**0.5
    b = Blob(rng.randint(-5000, 5000, filters).astype(np.int32), float(np.float32(x.scale * w.scale)), 0)
    case(kind, note, {"X": x, "W": w, "b": b}, **stated(x.scale * w.scale / ratio), **args)


def faint(*shape):
    """Within two steps of 0."""
    x = blob(*shape)
    return x._replace(data=(x.zero_point + rng.randint(-2, 3, shape)).astype(np.uint8))


def layer_cases():
    def conv(kind, note, channels, filters, kernel, group=1, **args):
        w = blob(filters, kernel, kernel, channels // group)
        terms = w.data[0].size
        layer(kind, note, blob(2, 7, 9, channels), w, filters, terms, kernel=kernel, group=group, **NHWC, **args)

    conv("Int8Conv", "1x1", 19, 21, 1)
    conv("Int8ConvRelu", "3x3 with a stride and pads", 3, 8, 3, stride=2, pads=[0, 1, 2, 1])
    conv("Int8Conv", "depthwise", 20, 20, 3, group=20, pad=1)
    conv("Int8ConvRelu", "dilated groups", 6, 9, 3, group=3, dilation=2, pad=2)
    conv("Int8Conv", "most results saturate", 8, 8, 1, ratio=0.05)

    def transposed(note, kernel, **args):
        w = blob(5, kernel, kernel, 3)
        layer("Int8ConvTranspose", note, blob(2, 4, 5, 5), w, 3, 5, kernel=kernel, **NHWC, **args)

    transposed("windows that only touch", 2, stride=2)
    transposed("twice the size", 4, stride=2, pad=1)
    transposed("a kernel that the stride does not divide", 5, strides=[2, 3], pads=[3, 1, 0, 2], adjs=[1, 2])
    transposed("a stride beyond the kernel", 2, stride=3)
    transposed("no stride", 3, pad=1)

    layer("Int8FC", "of images", blob(3, 2, 2, 9), blob(11, 36), 11, 36)
    layer("Int8FC", "long rows", blob(8, 1500), blob(9, 1500), 9, 1500)
    for ratio in (0.75, 0.25, 0.3):
        x, w = (each._replace(scale=0.5) for each in (faint(16, 300), faint(16, 300)))
        b = Blob(rng.randint(-50, 50, 16).astype(np.int32), 0.25, 0)
        case("Int8FC", f"ties at a ratio of {ratio}", {"X": x, "W": w, "b": b}, **stated(0.25 / ratio))
    x, w = blob(4, 6), blob(5, 6)
    b = Blob(rng.randint(-5000, 5000, 5).astype(np.int32), 1.0, 7)
    case("Int8FC", "a bias of another scale and zero point", {"X": x, "W": w, "b": b}, **stated(0.2))


def elementwise_cases():
    case("Int8Quantize", "beyond both ends", rand(3, 70) * 3, **stated(0.013))
    case("Int8Quantize", "ties", np.arange(-20, 20, dtype="f") / 4, Y_scale=0.5, Y_zero_point=7)
    case("Int8Dequantize", "every byte", every_byte())
    for kind in ("Int8Add", "Int8AddRelu", "Int8Sum", "Int8SumRelu"):
        case(kind, "three scales", {"A": blob(2, 9, 17), "B": blob(2, 9, 17)}, **stated(0.04))
    a = blob(300)
    case("Int8Add", "ties", {"A": a, "B": blob(300, like=a)}, **stated(2 * a.scale))
    case("Int8Add", "a coarse result", {"A": blob(300), "B": blob(300)}, **stated(3))
    x = every_byte()
    case("Int8Relu", "every byte", x, **kept(x))
    case("Int8LeakyRelu", "every byte", x, alpha=0.13, **stated(x.scale * 0.77))
    case("Int8LeakyRelu", "the default slope", x, **kept(x))
    case("Int8Sigmoid", "every byte", x, **PROBABILITIES)
    case("Int8Sigmoid", "both ends", x._replace(scale=0.125), **PROBABILITIES)
    case("Int8Softmax", "rows", blob(40, 10), **PROBABILITIES)
    case("Int8Softmax", "images with a winner", blob(8, 2, 2, 3)._replace(scale=0.25), **PROBABILITIES)


def image_cases():
    x = blob(2, 7, 9, 11)
    case("Int8MaxPool", "3x3 with pads", x, kernel=3, stride=2, pad=1, **NHWC, **kept(x))
    case("Int8MaxPoolRelu", "2x1", x, kernels=[2, 1], **NHWC, **kept(x))
    case("Int8MaxPool", "Caffe's sizes", x, kernel=2, stride=2, legacy_pad=3, **NHWC, **kept(x))
    case("Int8AveragePool", "ties", x, kernel=2, stride=2, **NHWC, **kept(x))
    case("Int8AveragePoolRelu", "pads", x, kernel=3, stride=2, pad=1, **NHWC, **stated(x.scale * 0.6))
    case("Int8AveragePool", "global", x, global_pooling=1, **NHWC, **stated(x.scale * 0.2))
    case("Int8ResizeNearest", "twice", x, width_scale=2.0, height_scale=2.0, **kept(x))
    case("Int8ResizeNearest", "fractions", x, width_scale=1.5, height_scale=0.7, **kept(x))
    case("Int8ResizeNearest", "output_size", x, output_size=[14, 27], **kept(x))
    rois = f32([0, 2, 3, 14, 11], [1, 0, 0, 17, 13], [1, 5.5, 4.2, 6, 9])
    bins = {"pooled_h": 2, "pooled_w": 3, "spatial_scale": 0.5}
    case("Int8RoIAlign", "2x2 samples", {"X": x, "R": rois}, sampling_ratio=2, **bins, **kept(x))
    case("Int8RoIAlign", "aligned", {"X": x, "R": rois}, aligned=1, **bins, **stated(x.scale * 1.1))


def movement_cases():
    x = blob(2, 3, 4, 6)
    pair = {"A": x, "B": blob(2, 3, 4, 6, like=x)}
    case("Int8Concat", "channels", {"A": x, "B": blob(2, 3, 4, 5, like=x)}, **NHWC, **kept(x))
    case("Int8Concat", "NCHW", pair, order="NCHW", **kept(x))
    case("Int8Concat", "no order", pair, **kept(x))
    case("Int8Concat", "an axis", pair, axis=2, **kept(x))
    case("Int8ChannelShuffle", "two groups", x, group=2, kernel=1, **NHWC, **kept(x))
    case("Int8Flatten", "from the third axis", x, axis=2, **kept(x))
    case("Int8Reshape", "an argument", x, ["Y", "old"], shape=[0, -1, 2], **kept(x))
    case("Int8Reshape", "an input", {"X": x, "S": i64(8, -1)}, ["Y", "old"], **kept(x))
    case("Int8Slice", "channels", x, starts=[0, 0, 0, 1], ends=[-1, -1, -1, 4], **kept(x))
    case("Int8Slice", "one axis", x, dim=2, start_idx=1, end_idx=3, **kept(x))
    case("Int8Transpose", "to NCHW", x, axes=[0, 3, 1, 2], **kept(x))


def cases():
    layer_cases()
    elementwise_cases()
    image_cases()
    movement_cases()
