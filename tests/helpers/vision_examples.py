"""More operator examples: windows that follow the size, Pad, Resize, indexing by tensors, and detectors' operators."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from helpers.operator_examples import example, ints, real


def spaced_pairs(x, head, tail, fill):
    """The windows of two taps, two apart, at a stride of 2 along the last axis."""
    padded = np.pad(x, [(0, 0), (0, 0), (head, tail)], constant_values=fill)
    return sliding_window_view(padded, 3, axis=-1)[:, :, ::2, ::2]


spaced = {"kernel": 2, "stride": 2, "dilation": 2}
example("MaxPool", [real(2, 2, 6)], lambda x: spaced_pairs(x, 1, 2, -9).max(-1), [0], pad=1, ceil_mode=1, **spaced)
example(
    "MaxPool",
    [np.array([[[1.0, 5, 2, 5, 0], [3, 0, 1, 0, 4]]])],
    lambda x: (spaced_pairs(x, 0, 0, 0).max(-1), [[[2, 2], [5, 9]]]),
    [0],
    ["y", "indices"],
    **spaced,
)
example(
    "AveragePool",
    [real(2, 2, 6)],
    lambda x: np.nanmean(spaced_pairs(x, 1, 0, np.nan), -1),
    [0],
    auto_pad="SAME_LOWER",
    **spaced,
)
for p in (1, 2, 2.5):
    example(
        "LpPool", [real(2, 2, 6)], lambda x, p=p: np.linalg.norm(spaced_pairs(x, 0, 0, 0), p, -1), [0], p=p, **spaced
    )
example("LpPool", [real(2, 3, 4)], lambda x: np.linalg.norm(x, 2, -1, keepdims=True), [0], global_pooling=1)
example(
    "Conv",
    [real(2, 2, 6), real(3, 2, 2)],
    lambda x, w: np.einsum("ncot,mct->nmo", spaced_pairs(x, 1, 0, 0), w),
    [0, 1],
    stride=2,
    dilation=2,
    auto_pad="SAME_LOWER",
)
example(
    "ConvTranspose",
    [real(2, 2, 3), real(2, 3, 2)],
    lambda x, w: np.einsum("nco,cmt->nmot", x, w).reshape(2, 3, 6)[..., 1:],
    [0, 1],
    stride=2,
    output_sides=[5],
)

for mode in ("constant", "reflect", "edge", "wrap"):
    example(
        "Pad",
        [real(3, 2, 5)],
        lambda x, mode=mode: np.pad(x[..., 1:], [(2, 1), (0, 0), (0, 3)], mode),
        [0],
        pads=[-1, 2, 3, 1],
        axes=[-1, 0],
        mode=mode,
    )
example("Pad", [ints([1, 2])], lambda x: ints([7, 1, 2], [7, 7, 7]), pads=[0, 1, 1, 0], value=7)
example("Pad", [real(2, 3), ints(1, -1), np.array(2.0), ints(1)], lambda x, *_: np.c_[[2, 2], x[:, :2]], [0])

example("Resize", [real(1, 2, 3), ints(6)], lambda x, _: x.repeat(2, 2), [0], given=["sizes"], mode="nearest")
example("Resize", [real(1, 3, 2)], lambda x: x.repeat(2, 1), [0], scales=[2.0], axes=[1], mode="nearest")
example(
    "Resize",
    [ints(1, 2, 3, dtype="u1")],
    lambda x: x[[0, 0, 1, 1, 2]],
    sizes=[5],
    mode="nearest",
    rounding="floor",
    coordinates="asymmetric",
)
example(
    "Resize",
    [real(2, 6)],
    lambda x: x @ [[3 / 9, 0], [3 / 9, 0], [2 / 9, 1 / 9], [1 / 9, 2 / 9], [0, 3 / 9], [0, 3 / 9]],
    [0],
    sizes=[2],
    antialias=1,
)
example(
    "Resize", [real(2, 4)], lambda x: x @ [[-1], [9], [9], [-1]] / 16, [0], sizes=[1], mode="cubic", cubic_coeff_a=-0.5
)
example(
    "Resize",
    [real(2, 3)],
    lambda x: np.c_[x[:, :2].mean(1), x[:, 1:].mean(1), [4, 4]],
    [0],
    sizes=[3],
    roi=[0.25, 1.25],
    coordinates="tf_crop_and_resize",
    extrapolation_value=4,
)
