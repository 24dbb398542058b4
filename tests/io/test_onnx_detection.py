"""One import of an operator that indexes, ranks, chooses or samples gives onnxruntime's results at every size."""

from itertools import product

import numpy as np
import pytest
from helpers.onnx_nodes import Node, check_node, normal

from minifw.ops import OperatorError


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_blocks_of_pixels(mode):
    check_node("DepthToSpace", [normal(2, 18, 3, 5)], [normal(1, 9, 4, 1)], blocksize=3, mode=mode)
    check_node("SpaceToDepth", [normal(2, 3, 6, 10)], [normal(1, 1, 2, 4)], blocksize=2)


def test_col2im():
    runs = [normal(2, 12, 20), [5, 6], [2, 3]], [normal(1, 4, 21), [3, 6], [2, 2]]
    check_node("Col2Im", *runs, strides=[2, 1], dilations=[1, 2], pads=[2, 1, 2, 2])


def test_unpooling():
    runs = [[normal(*shape), integers(0, 4 * np.prod(shape), *shape)] for shape in [(2, 3, 4, 5), (1, 2, 3, 1)]]
    check_node("MaxUnpool", *runs, kernel_shape=[2, 2], strides=[2, 2])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_elements(axis):
    check_node(
        "GatherElements",
        [normal(5, 4, 7), integers(-4, 4, 3, 4, 6)],
        [normal(2, 3, 2), integers(-2, 2, 2, 1, 2)],
        axis=axis,
    )


@pytest.mark.parametrize("batch_dims", [0, 1])
def test_gather_nd(batch_dims):
    runs = [normal(3, 4, 5, 9), integers(-3, 3, 3, 7, 2)], [normal(2, 2, 3, 2), integers(-2, 2, 2, 1, 3)]
    check_node("GatherND", *runs, batch_dims=batch_dims)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scattering(reduction):
    runs = [[normal(n, 5), integers(-5, 5, n - 1, 9), normal(n - 1, 9)] for n in (7, 2)]
    check_node("ScatterElements", *runs, axis=1, reduction=reduction)
    runs = [[normal(3, 4, n), integers(-3, 3, 2, 6, 2), normal(2, 6, n)] for n in (19, 1)]
    check_node("ScatterND", *runs, reduction=reduction)


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache(mode):
    runs = [[normal(2, 3, 9, 5), normal(2, 3, n, 5), np.array([9 - n, 2]) * (1 + (mode == "circular"))] for n in (4, 1)]
    check_node("TensorScatter", *runs, opset=24, mode=mode)


@pytest.mark.parametrize("axis", [0, 1])
def test_reversing(axis):
    runs = [[normal(n, n, 3), integers(1, n + 1, n)] for n in (5, 2)]
    check_node("ReverseSequence", *runs, time_axis=axis, batch_axis=1 - axis)


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("GatherElements", [normal(2, 3), [[0, 2]]], "indices must be from -2 to 1; got 2"),
        ("GatherND", [normal(2, 3), [[1, -4]]], "indices along axis 1 must be from -3 to 2; got -4"),
        ("ScatterElements", [normal(2, 3), [[-3]], normal(1, 1)], "indices must be from -2 to 1; got -3"),
        ("ScatterND", [normal(2, 3), [[2]], normal(1, 3)], "indices along axis 0 must be from -2 to 1; got 2"),
        ("TensorScatter", [normal(1, 4, 2), normal(1, 2, 2), [3]], "starts must be from 0 to 2; got 3"),
        ("ReverseSequence", [normal(2, 1), [3]], "lengths must be from 0 to 2; got 3"),
        ("Compress", [normal(1), [True, True]], "beyond the 1 slices"),
        ("RoiAlign", [normal(1, 1, 3, 3), normal(1, 4), [1]], "images must be from 0 to 0; got 1"),
        ("RoiAlign", [normal(1, 1, 3, 3), np.float32([[0, 0, 1e30, 1e30]]), [0]], "within 32768 pixels"),
    ],
)
def test_positions_out_of_range_are_refused(kind, inputs, message):
    node = Node(kind, inputs, opset=24)
    for run in (node.on_definitions, node.on_kernels):
        with pytest.raises(OperatorError, match=message):
            run(*inputs)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u1"])
def test_top_k_with_ties(largest, dtype):
    node = Node("TopK", [np.zeros((1, 1, 1), dtype), [1]], outputs=2, axis=1, largest=largest)
    for shape, k in [((1, 5000, 1), 300), ((3, 37, 2), 37), ((2, 9, 3), 1), ((1, 1, 1), 1), ((2, 70, 1), 2)]:
        node.check(integers(-40, 40, *shape).astype(dtype), [k])
    node.check(np.arange(200).reshape(1, -1, 1).astype(dtype), [17])


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_special_numbers(largest):
    x = np.float32([1, np.nan, 0.0, -np.inf, -0.0, np.inf, -np.nan, 0.0, -1e-45])
    order = [1, 6, 5, 0, 2, 4, 7, 8, 3] if largest else [3, 8, 2, 4, 7, 0, 5, 1, 6]
    Node("TopK", [x, [9]], outputs=2, largest=largest).check(x, [9], expected=[x[order], np.array(order)])


def test_choosing_by_data():
    check_node("NonZero", [integers(0, 2, 3, 4, 5)], [np.zeros((1, 2, 1), "i8")])
    check_node("Compress", [normal(3, 5), integers(0, 2, 4) > 0], [normal(2, 1), [False]], axis=1)
    for settings in ({}, {"sorted": 0}, {"axis": 0}, {"axis": 0, "sorted": 0}):
        check_node("Unique", [integers(0, 3, 12, 2)], [integers(0, 2, 5, 1)], outputs=4, **settings)


def boxes_and_scores(batch, classes, count):
    random = np.random.default_rng(count)
    corners = random.uniform(0, 40, (batch, count, 2))
    boxes = np.concatenate([corners, corners + random.uniform(-5, 25, corners.shape)], axis=2)
    return boxes.astype("f4"), random.random((batch, classes, count)).round(2).astype("f4")


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize(("limit", "overlap", "least"), [(1000, 0.5, None), (20, 0.3, 0.25), (5, None, 2.0)])
def test_suppression(center_point_box, limit, overlap, least):
    settings = [[limit], *(None if x is None else np.float32([x]) for x in (overlap, least))]
    runs = [[*boxes_and_scores(*sizes), *settings] for sizes in [(2, 3, 700), (1, 1, 1), (1, 2, 129)]]
    check_node("NonMaxSuppression", *runs, center_point_box=center_point_box)


@pytest.mark.parametrize(
    ("mode", "ratio", "coordinates"), [*product(["avg", "max"], [0, 2], ["half_pixel", "output_half_pixel"])]
)
def test_roi_align(mode, ratio, coordinates):
    runs = []
    for shape, count in [((2, 19, 9, 13), 40), ((2, 3, 1, 6), 7)]:
        [rois], _ = boxes_and_scores(1, 1, count)
        rois = np.sort(rois.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        runs.append([normal(*shape), rois - 8, integers(0, 2, count)])
    bins = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio}
    check_node("RoiAlign", *runs, opset=16, mode=mode, coordinate_transformation_mode=coordinates, **bins)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [*product(["linear", "nearest"], [2, 3]), ("cubic", 2)])
def test_grid_sample(mode, rank, padding_mode, align_corners):
    runs = [[normal(2, 3, *sides[:rank]), normal(2, *(4, 3, 2)[:rank], rank)] for sides in [(5, 7, 3), (2, 3, 6)]]
    check_node("GridSample", *runs, mode=mode, padding_mode=padding_mode, align_corners=align_corners)
