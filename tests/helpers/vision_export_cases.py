"""More export cases: automatic padding, Pad, Resize, indexing by tensors, and the operators of detectors."""

from typing import get_args

import numpy as np

from helpers.export_cases import AVERAGE_POOLS, CONVS, DILATED, MAX_POOLS, NO_EFFECT, POOLS, WINDOWS, case, floats, ints
from minifw.ops.tensor.scattering import Reduction

FLOAT32_IMAGES = np.random.default_rng(0).standard_normal((2, 2, 8, 7)).astype("f4")
"""For what ONNX's reference evaluator, which would check the other types, gets wrong."""

# Windows
KERNEL = {"kernel": 9, "kernels": [9, 9], "kernel_h": 9, "kernel_w": 9}
NO_EFFECT[f"{CONVS} DepthwiseConv ConvTranspose"] |= KERNEL
for auto_pad in ("SAME_UPPER", "SAME_LOWER"):
    case(f"{CONVS} DepthwiseConv ConvTranspose", "n 2 h w", "2 1 3 2", group=2, stride=2, auto_pad=auto_pad)
    case("Conv ConvTranspose", "n 2 h w", "2 2 2 2", dilation=3, auto_pad=auto_pad)
    case("Conv", "n 2 h w", "2 2 1 1", stride=4, auto_pad=auto_pad, refused_when_free="auto_pad.*fixed size")
    case("ConvTranspose", "n 2 h w", "2 2 1 1", stride=4, auto_pad=auto_pad)
    case(f"{POOLS} LpPool", "n 2 h w", kernels=[3, 2], stride=2, auto_pad=auto_pad)
case("ConvTranspose", "n 2 3 4", "2 2 3 3", stride=2, output_sides=[6, 10])
for window in [*DILATED[:3], {"kernel": 3, "stride": 2, "pads": [1, 0, 1, 1], "ceil_mode": 1}]:
    case(f"{POOLS} LpPool", "n 2 h w", **window)
    case(AVERAGE_POOLS, FLOAT32_IMAGES, count_include_pad=1, **window)
case("MaxPool", "n 2 h w", kernel=2, dilation=3, pad=2, refused="smaller than the kernel")
case(MAX_POOLS, "n 2 h w", outputs=2, kernel=2, pad=1, storage_order=1)
case("MaxPool", "n h w 2", outputs=2, kernel=2, order="NHWC")
for window in [*WINDOWS, {"kernel": 3, "stride": 2, "legacy_pad": 3}]:
    case("LpPool", "n 2 h w", p=3.0, **window)
case("LpPool", "n h w 2", global_pooling=1, order="NHWC", p=1.0)
case("LpPool", "n 2 h w", kernel=2, p=1.5, refused="whole number")

# Padding and resizing
for mode in ("constant", "reflect", "edge", "wrap"):
    case("Pad", "h 2 w", pads=[2, -1, -1, 3], axes=[-1, 0], mode=mode)
case("Pad", "n w", pads=[1, 0, 0, 2], value=1.0)
case("Pad", "n w", ints(1, 2), "1", ints(-1))
case("Pad", "n w", ints(0), given=["axes"], pads=[1, 2])

RESIZES = "Resize UpsampleBilinear"
case(RESIZES, "n 2 h w", scales=[2.0], coordinates="tf_half_pixel_for_nn", refused="tf_half_pixel_for_nn")
case(RESIZES, "n 2 h w", scales=[0.5, 1.5], axes=[3, 2], antialias=1)
case(RESIZES, FLOAT32_IMAGES, scales=[0.75, 1.5], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1)
cropping = {"coordinates": "tf_crop_and_resize", "extrapolation_value": 3.0}
case(RESIZES, "n 2 h w", scales=[1.5, 2.0], roi=[0.25, -0.125, 0.75, 1.25], **cropping)
case(RESIZES, "n 2 h w", floats(0.25, 0, 1.5, 0.5), floats(), ints(5, 4), scales=[2.0], **cropping)
case(RESIZES, "n 2 h w", floats(2, 1.5), given=["scales"])
for policy in ("not_larger", "not_smaller"):
    case(RESIZES, "n 2 h w", ints(5, 9), given=["sizes"], keep_aspect_ratio_policy=policy)

for mode in ("DCR", "CRD"):
    case("DepthToSpace", "n 8 h w", blocksize=2, mode=mode)
    case("SpaceToDepth", "n 3 4 6", blocksize=2, mode=mode)
case("Fold", "n 12 20", ints(5, 6), ints(2, 3), strides=[2, 1], dilations=[1, 2], pads=[2, 1, 2, 2])
PLACES = np.arange(12).reshape(1, 2, 2, 3) * 2
case("MaxUnpool", "1 2 2 3", PLACES, kernels=[2, 3], strides=[2, 1], pads=[0, 1, 0, 0])
case("MaxUnpool", "1 2 2 3", PLACES, ints(1, 2, 4, 7), kernels=[2, 2], strides=[2, 2])

# Indexing
case("GatherElements", "h w", ints([0, -1, 2], [1, 1, 0]), axis=1)
case("GatherND", "h w 2", ints([0, -1], [3, 2], [0, -1]))
case("GatherND", "2 w 3", ints([[1], [-2]], [[0], [0]]), batch_dims=1)
for reduction in get_args(Reduction):
    case("ScatterElements", "h w", ints([0, -1, 2], [1, 3, 0]), "2 3", axis=1, reduction=reduction)
    case("ScatterND", "h 3", ints([4], [-1]), "2 3", reduction=reduction)
case("TensorScatter", "n 2 h 3", "n 2 4 3")
case("TensorScatter", "2 h w", "2 h 3", ints(1, 4), axis=-1)
case("TensorScatter", "2 5 w", "2 3 w", ints(4, 11), mode="circular")
case("ReverseSequence", "h 2 3", ints(5, 2))
case("ReverseSequence", "2 h", ints(1, 6), time_axis=1)
case("TopK", "n h w", outputs=3, k=3, axis=1, largest=0)
case("TopK", "n w", ints(4), outputs=2)
case("NonZero", "n w")
case("Compress", "h w", np.array([True, False, True]), axis=-1)
case("Compress", "h w", np.array([False, True, True]))
case("Unique", floats(3, 1, 3, 2, 1), outputs=4, sorted=0)
case("Unique", floats([3, 1, 3], [2, 0, 2]), outputs=2, axis=1)

# Detectors
BOXES = floats([[1, 1, 3, 3], [1, 1, 3, 4], [2, 2, 3, 5], [7, 7, 9, 9]])
SCORES = floats([[0.9, 0.8, 0.7, 0.1], [0.2, 0.6, 0.5, 0.4]])
for center_point_box in (0, 1):
    case("NonMaxSuppression", BOXES, SCORES, ints(3), floats(0.2), floats(0.3), center_point_box=center_point_box)
case("NonMaxSuppression", BOXES, SCORES, ints(3), floats(0.45), given=["limit", "score_threshold"])
ROIS = floats([1, 1, 0.5, 9, 12], [0, -2, 3, 5, 20])
case("RoIAlign", FLOAT32_IMAGES, ROIS, pooled_h=2, pooled_w=3, spatial_scale=0.5, sampling_ratio=1, aligned=1)
case("RoIAlign", FLOAT32_IMAGES, ROIS[:, 1:], ints(1, 0), mode="max", order="NHWC")
case("RoIAlign", FLOAT32_IMAGES, ROIS[:, 1:])
for mode, padding_mode in [("linear", "zeros"), ("nearest", "border"), ("cubic", "reflection")]:
    case("GridSample", "n 2 h w", "n 3 w 2", mode=mode, padding_mode=padding_mode, align_corners=mode == "nearest")
