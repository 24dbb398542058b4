"""More export cases: quantising, and layers of bytes."""

import numpy as np

from helpers.export_cases import DILATED, NO_EFFECT, WINDOWS, case, floats, ints
from helpers.vision_export_cases import KERNEL

SCALE = np.array(0.03, "f4")
SCALES = floats(0.03, 0.011)

NO_EFFECT["QuantizeLinear"] = {"by_reciprocal": 1}
NO_EFFECT["MatMulInteger"] = {"broadcast": 1, "trans_a": 1, "trans_b": 1, "keepdims": 1}
NO_EFFECT["QuantizedFC"] = {"float16_compute": 1}
NO_EFFECT["ConvInteger QuantizedConv"] = KERNEL | dict.fromkeys(
    ["exhaustive_search", "float16_compute", "no_gradient_to_input", "fuse_relu_before_depthwise_conv"], 1
)

LINEAR = "QuantizeLinear DequantizeLinear"
case(LINEAR, "n 3", SCALE)
case(LINEAR, "n 3", floats([0.03]))
case("QuantizeLinear", "n 3", np.array(0.03, "f2"))
for dtype in ("u1", "i1", "u2", "i2"):
    case(LINEAR, "n 3", SCALE, ints(5, dtype=dtype))
    case(LINEAR, "n 2 2", SCALES, ints(5, 90, dtype=dtype), axis=-1)
    case(LINEAR, "1 5", SCALES[None], ints([5, 90], dtype=dtype), block_size=3)
case("DynamicQuantizeLinear", "n 3 w", outputs=3)


def weights(dtype, *shape):
    """Of 7 bits, because onnxruntime's sums of larger ones saturate on processors without VNNI."""
    return np.random.default_rng(0).integers(0 if dtype == "u1" else -63, 64, shape, dtype)


def convolution(images, *filters, **arguments):
    w = weights("i1", *filters)
    case("ConvInteger", images, w, **arguments)
    case("QuantizedConv", images, SCALE, np.array(5, "i1"), w, SCALES, ints(900, -70), **arguments)


for window in [*WINDOWS, *DILATED, {"kernel": 3, "stride": 2, "pad": 1, "legacy_pad": 3}]:
    convolution("n 4 h w", 2, 4, 3, 3, **window)
convolution("n h w 4", 2, 3, 2, 2, group=2, order="NHWC")
for auto_pad in ("SAME_UPPER", "SAME_LOWER"):
    convolution("n 2 h w", 2, 2, 3, 2, stride=2, auto_pad=auto_pad)

for dtype in ("u1", "i1"):
    zero = np.array(5, dtype)
    zeros = ints(3, 40, dtype=dtype)
    filters = weights(dtype, 2, 2, 3, 3)
    case("ConvInteger", "n 2 h w", filters, zero, zeros[:1], pad=1)
    case("ConvInteger", "n 2 h w", filters, zero, given=["W_zero"])
    case("MatMulInteger", "n h 3", weights(dtype, 3, 2), zero, zeros)
    case("MatMulInteger", "2 h 3", weights(dtype, 2, 3, 2), zero, given=["B_zero"])
    for kind, x, w in [("QuantizedConv", "n 2 h w", filters), ("QuantizedFC", "n 2 3", weights(dtype, 2, 6))]:
        case(kind, x, SCALE, zero, w, SCALES, floats(0.5, -2), zeros)
        case(kind, x, SCALE, zero, w, SCALE, zeros, given=["W_zero"])
        case(kind, x, SCALES[:1], zero, w, SCALE, ints(900, -70), zero)
    case("QuantizedFC", "n h 3", SCALE, zero, weights(dtype, 1, 2, 3), SCALES, ints(900, -70), axis=2, axis_w=2)
case("MatMulInteger", "4", weights("i1", 4))
case("MatMulInteger", "n 4", weights("u1", 4))
