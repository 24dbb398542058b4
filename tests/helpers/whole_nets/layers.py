"""Products, windows and normalisations."""

from math import prod

from helpers.whole_nets.families import adds

ORDERS = ("NCHW", "NCHW", "NHWC")


class Image:
    """A blob that is taken as a batch of images."""

    def __init__(self, b, kind="", x=None, order=None):
        named_rank = [int(kind[-2]) + 2] if kind.endswith("D") else []
        self.x = x or b.x(*named_rank or [4])
        self.order = order or b.pick(*ORDERS)
        shape = b.shape(self.x)
        self.channels = shape[self.order.index("C") if self.order == "NCHW" else -1]
        self.sides = shape[2:] if self.order == "NCHW" else shape[1:-1]

    def filters(self, count, depth, kernel):
        taps = (kernel,) * len(self.sides)
        return (count, depth, *taps) if self.order == "NCHW" else (count, *taps, depth)

    def groups(self):
        return 2 - self.channels % 2


def window(b, image, kernel):
    return {"kernel": kernel, "stride": b.pick(1, 1, 2), "pad": kernel // 2, "order": image.order}


@adds("Conv Conv1D Conv2D Conv3D DepthwiseConv ConvBackwardData ConvBackwardFilter")
def convolution(b, kind):
    image = Image(b, kind)
    kernel = b.pick(1, 3, 3, 2)
    group = image.channels if kind == "DepthwiseConv" else b.pick(1, 1, 1, image.groups(), image.channels)
    count = group * b.pick(1, 2) if group == image.channels > 1 else b.pick(4, 16)
    w = b.weight(*image.filters(count, image.channels // group, kernel))
    arguments = window(b, image, kernel) | {"group": group}
    arguments["engine"] = b.pick("", "", "", "DIRECT", "WINOGRAD", "DEPTHWISE", "PLANAR")
    if b.chance(0.15):
        arguments |= {"dilation": 2, "pad": kernel - 1}
    if b.chance(0.1):
        arguments["fuse_relu_before_depthwise_conv"] = 1
    if "Backward" in kind:
        return b.add(kind, [image.x, w, b.add("Conv", [image.x, w], **arguments)], **arguments)
    if b.chance(0.05):
        shapes = [b.shape(image.x), b.shape(w)]
        b.as_float(b.add(kind, [b.constant(b.rng.integers(-128, 128, shape), "i1") for shape in shapes], **arguments))
    bias = [b.weight(count)] if b.chance(0.5) else []
    return b.add(kind, [image.x, w, *bias], **arguments)


@adds("ConvTranspose")
def transposed_convolution(b, kind):
    image = Image(b)
    kernel = b.pick(2, 3)
    inputs = [image.x, b.weight(*image.filters(image.channels, 4, kernel)), b.weight(4)]
    return b.add(kind, inputs, kernel=kernel, stride=b.pick(1, 2), pad=(kernel - 1) // 2, order=image.order)


@adds("MaxPool MaxPool1D MaxPool2D MaxPool3D AveragePool AveragePool1D AveragePool2D AveragePool3D")
def pooling(b, kind):
    image = Image(b, kind)
    if b.chance(0.2):
        return b.add(kind, [image.x], global_pooling=1, order=image.order)
    return b.add(kind, [image.x], **window(b, image, b.pick(2, 3)))


@adds("Im2Col Col2Im")
def columns(b, kind):
    image = Image(b)
    arguments = window(b, image, 2)
    y = b.add("Im2Col", [image.x], **arguments)
    return y if kind == "Im2Col" else b.add(kind, [y, image.x], **arguments)


@adds("PadImage")
def padding(b, kind):
    image = Image(b)
    is_roomy = min(image.sides) > 2
    pads = b.pick([1, 1, 1, 1], [0, 2, -1, 1] if is_roomy else [0, 2, 0, 1])
    mode = b.pick("constant", "edge", "reflect" if is_roomy else "edge")
    return b.add(kind, [image.x], pads=pads, mode=mode, order=image.order)


@adds("ResizeNearest Resize UpsampleBilinear")
def resizing(b, kind):
    image = Image(b)
    height, width = b.pick((2.0, 2.0), (1.5, 1.0), (1.0, 1.7))
    if kind == "Resize":
        return b.add(kind, [image.x], scales=[height, width], mode=b.pick("linear", "nearest"))
    order = {"order": image.order} if kind == "ResizeNearest" else {}
    return b.add(kind, [image.x], height_scale=height, width_scale=width, **order)


@adds("AffineChannel PRelu ChannelShuffle LRN")
def channelwise(b, kind):
    image = Image(b, x=b.x(2, 3, 4))
    x, order = image.x, image.order
    if kind == "AffineChannel":
        vectors = [b.weight(image.channels) for _ in range(2)]
        return b.add(kind, [x, *vectors], [b.target(x)], is_learnable=b.pick(0, 1), order=order)
    if kind == "PRelu":
        return b.add(kind, [x, b.weight(b.pick(1, image.channels))], [b.target(x)], order=order)
    if kind == "LRN":
        return b.add(kind, [x], size=3, alpha=0.1, beta=0.75, order=order)
    return b.add(kind, [x], group=image.groups(), order=order)


def batch_norm(b, image):
    vectors = [b.weight(image.channels) for _ in range(3)] + [b.positive(image.channels)]
    is_test = b.chance(0.2 if b.training else 0.6)
    y = b.name()
    outputs = [y] if is_test else [y, *vectors[2:], b.name(), b.name()]
    b.add("SpatialBN", [image.x, *vectors], outputs, pooled=False, is_test=is_test, order=image.order)
    b.pool.append(y)
    return y


@adds("SpatialBN InstanceNorm GroupNorm LayerNorm")
def normalisation(b, kind):
    image = Image(b, x=b.x(2, 3, 4))
    if kind == "SpatialBN":
        return batch_norm(b, image)
    if kind == "LayerNorm":
        axis = b.pick(1, -1)
        affine = [b.weight(*b.shape(image.x)[axis:]) for _ in range(b.pick(0, 2))]
        y = b.add(kind, [image.x, *affine], 3, pooled=False, axis=axis, elementwise_affine=bool(affine))
    else:
        group = {"group": image.groups()} if kind == "GroupNorm" else {}
        inputs = [image.x, b.weight(image.channels), b.weight(image.channels)]
        y = b.add(kind, inputs, b.pick(1, 3), pooled=False, order=image.order, **group)
    b.pool.append(y)
    return y


@adds("FC FCTransposed MatMul")
def product(b, kind):
    x = b.x(2) if kind == "MatMul" else b.x(2, 3, 4)
    inner = prod(b.shape(x)[1:])
    count = b.pick(6, 20)
    if kind != "MatMul":
        shape = (count, inner) if kind == "FC" else (inner, count)
        return b.add(kind, [x, b.weight(*shape), b.weight(count)])
    if b.chance(0.5):
        return b.add(kind, [x, b.like(x)], **{"trans_a" if len(b.value(x)) > inner else "trans_b": 1})
    return b.add(kind, [x, b.weight(inner, count)])


@adds("BatchMatMul")
def batched_product(b, kind):
    x = b.x(3, 4)
    if b.chance(0.3) and b.shape(x)[-2] <= 32:
        return b.add(kind, [x, b.like(x)], trans_b=1)
    return b.add(kind, [x, b.weight(b.shape(x)[-1], 6)], broadcast=1)
