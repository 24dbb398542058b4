"""Caffe2's Int8 operators, between an Int8Quantize and an Int8Dequantize. Their blobs stay out of the pool."""

from math import prod

from helpers.whole_nets.families import adds


def _stated(b):
    return {"Y_scale": b.pick(0.02, 0.25), "Y_zero_point": b.pick(0, 120)}


def _quantised(b, x, stated=None):
    x = b.add("Cast", [x], pooled=False, to=b.type_code("f4"), from_type=b.type_code())
    return b.add("Int8Quantize", [x], **(stated or _stated(b)))


def _result(b, kind, inputs, outputs=1, **arguments):
    y = b.add("Int8Dequantize", [b.add(kind, inputs, outputs, **arguments)], pooled=False)
    return b.add("StopGradient", [b.add("Cast", [y], pooled=False, to=b.type_code(), from_type=b.type_code("f4"))])


def _weight(b, *shape):
    values = b.rng.integers(0, 256, shape, "u1").tobytes()
    scale = 0.01 / prod(shape[1:]) ** 0.5
    return b.add("Int8GivenTensorFill", [], shape=shape, values=values, Y_scale=scale, Y_zero_point=b.pick(128, 101))


def _bias(b, count):
    return b.add("Int8GivenIntTensorFill", [], shape=[count], values=b.rng.integers(-3000, 3000, count))


@adds("Int8Quantize Int8Dequantize Int8LeakyRelu Int8Sigmoid Int8Softmax")
def activating(b, kind):
    return _result(b, kind if "uantize" not in kind else "Int8LeakyRelu", [_quantised(b, b.x(2, 4))], **_stated(b))


@adds("Int8Add Int8AddRelu Int8Sum Int8SumRelu")
def adding(b, kind):
    x = b.x(2, 4)
    terms = [x, *(b.like(x) for _ in range(1 if "Add" in kind else b.pick(0, 1, 2)))]
    return _result(b, kind, [_quantised(b, term) for term in terms], **_stated(b))


@adds("Int8Conv Int8ConvRelu Int8ConvTranspose")
def convolving(b, kind):
    x = b.x(4)
    order = b.pick("NHWC", "NHWC", "NCHW")
    channels = b.shape(x)[order.index("C")]
    group = b.pick(1, channels)
    filters = group * b.pick(1, 3)
    kernel = b.pick(1, 3)
    count, depth = (channels, filters // group) if "Transpose" in kind else (filters, channels // group)
    w = _weight(b, count, kernel, kernel, depth) if order == "NHWC" else _weight(b, count, depth, kernel, kernel)
    inputs = [_quantised(b, x), w, *[_bias(b, filters)] * b.pick(0, 1, 1)]
    window = {"kernel": kernel, "pad": kernel // 2, "stride": b.pick(1, 2)}
    return _result(b, kind, inputs, order=order, group=group, **window, **_stated(b))


@adds("Int8FC Int8GivenTensorFill Int8GivenIntTensorFill")
def multiplying(b, kind):
    x = b.x(2, 4)
    return _result(b, "Int8FC", [_quantised(b, x), _weight(b, 5, prod(b.shape(x)[1:])), _bias(b, 5)], **_stated(b))


@adds("Int8MaxPool Int8MaxPoolRelu Int8AveragePool Int8AveragePoolRelu")
def pooling(b, kind):
    window = b.pick({"global_pooling": 1}, {"kernel": 3, "pad": 1, "stride": 2})
    stated = _stated(b) if "Average" in kind else {}
    return _result(b, kind, [_quantised(b, b.x(4))], order=b.pick("NHWC", "NCHW"), **window, **stated)


@adds("Int8RoIAlign")
def aligning(b, kind):
    rois = b.constant([[0, 0, 0, 3, 2], [0, -1, 0.5, 2.5, 9]], "f4")
    return _result(b, kind, [_quantised(b, b.x(4)), rois], pooled_h=2, pooled_w=2, sampling_ratio=2, **_stated(b))


@adds("Int8Concat")
def joining(b, kind):
    x = b.x(4)
    stated = _stated(b)
    return _result(b, kind, [_quantised(b, part, stated) for part in (x, b.like(x))], axis=b.pick(0, 3))


@adds("Int8Relu Int8ResizeNearest Int8ChannelShuffle Int8Flatten Int8Reshape Int8Slice Int8Transpose")
def moving(b, kind):
    x = b.x(4)
    channels = b.shape(x)[3]
    arguments = {
        "Int8ResizeNearest": b.pick({"width_scale": 2.0}, {"output_size": [3, 5]}),
        "Int8ChannelShuffle": {"order": "NHWC", "group": 2 - channels % 2},
        "Int8Reshape": {"shape": [-1, channels]},
        "Int8Slice": {"dim": 3, "start_idx": channels // 2},
        "Int8Transpose": {"axes": [0, 3, 1, 2]},
    }
    return _result(b, kind, [_quantised(b, x)], 2 if kind == "Int8Reshape" else 1, **arguments.get(kind, {}))
