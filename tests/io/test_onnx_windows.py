"""One import of a convolution, a pooling, a Pad or a Resize gives onnxruntime's results at every size."""

from itertools import product
from typing import get_args

import numpy as np
import pytest
from helpers.onnx_nodes import Node, check_node, normal, onnx

from minifw.io.onnx import ConversionError, from_onnx
from minifw.ops import OperatorError
from minifw.ops.nn.interpolation import Coordinates, Rounding
from minifw.workspace import Predictor, Workspace
from minifw.workspace.explaining import explain

IMAGES = [normal(2, 3, h, w) for h, w in [(9, 14), (7, 7), (8, 11), (12, 10), (13, 9)]]
same = pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])


def imported(inputs, body):
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    return from_onnx(onnx.parser.parse_model(f"{header} g ({inputs}) => (float[] y) {{ {body} }}"))


def with_images(*others):
    return [[x, *others] for x in IMAGES]


@same
@pytest.mark.parametrize("constants", [[1], []], ids=["stored", "computed"])
@pytest.mark.parametrize(("kernel", "strides"), [((3, 2), (2, 1)), ((4, 1), (3, 2))])
def test_conv(auto_pad, constants, kernel, strides):
    check_node("Conv", *with_images(normal(4, 3, *kernel)), constants=constants, auto_pad=auto_pad, strides=strides)


@same
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(1, 4, 1), (2, 5, 1), (2, 2, 3), (3, 3, 2)])
def test_same_where_onnxruntime_refuses_or_crops(auto_pad, taps, stride, dilation):
    """The reference has plain pads, by ONNX's formula."""
    w = normal(2, 3, taps, taps)
    window = {"strides": [stride] * 2, "dilations": [dilation] * 2}
    node = Node("Conv", [IMAGES[0], w], auto_pad=auto_pad, **window)
    for x in IMAGES:
        sides = np.array(x.shape[2:])
        totals = np.maximum((np.ceil(sides / stride).astype(int) - 1) * stride + (taps - 1) * dilation + 1 - sides, 0)
        halves = [totals // 2, totals - totals // 2][:: 1 if auto_pad == "SAME_UPPER" else -1]
        plain = Node("Conv", [x, w], pads=np.ravel(halves).tolist(), **window)
        node.check(x, w, compiled=x is IMAGES[0], expected=plain.in_onnxruntime(x, w))


@same
@pytest.mark.parametrize("others", [{}, {"output_padding": [1, 0]}, {"dilations": [2, 1]}])
def test_conv_transpose(auto_pad, others):
    check_node("ConvTranspose", *with_images(normal(3, 2, 3, 4)), auto_pad=auto_pad, strides=[2, 3], **others)


@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
def test_conv_transpose_to_a_stated_shape(auto_pad):
    runs = [[normal(1, 3, h, w), normal(3, 2, 3, 4)] for h, w in [(4, 4), (5, 3)]]
    node = check_node("ConvTranspose", *runs, constants=[1], auto_pad=auto_pad, strides=[2, 3], output_shape=[10, 11])
    with pytest.raises(OperatorError, match="can be from 1 to 7; got 10"):
        node.on_definitions(normal(1, 3, 2, 3))


POOLINGS = [
    {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [4, 2], "strides": [3, 1], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "strides": [2, 3], "ceil_mode": 1, "auto_pad": "VALID"},
    {"kernel_shape": [3, 2], "strides": [3, 2], "ceil_mode": 1, "pads": [1, 1, 2, 0]},
    {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": 1, "pads": [1, 1, 1, 1], "dilations": [2, 3]},
    {"kernel_shape": [3, 3], "dilations": [3, 2], "pads": [2, 0, 1, 2]},
]


@pytest.mark.parametrize("window", POOLINGS)
@pytest.mark.parametrize(
    ("kind", "others"),
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
def test_pooling(kind, others, window):
    if "count_include_pad" in others and {"ceil_mode", "dilations"} <= window.keys():
        with pytest.raises(ConversionError, match="runtimes disagree"):
            Node(kind, IMAGES[:1], **window, **others)
    else:
        check_node(kind, *with_images(), **window, **others)


def test_a_dilated_window_as_large_as_the_image_is_not_the_image():
    x = normal(1, 2, 3)
    for kind in ("MaxPool", "AveragePool"):
        check_node(kind, [x], kernel_shape=[3], dilations=[2], pads=[0, 2])


def test_a_window_that_steps_over_the_image_is_refused():
    node = Node("MaxPool", [normal(1, 1, 1)], kernel_shape=[2], dilations=[2], pads=[1, 1])
    with pytest.raises(OperatorError, match="would be empty"):
        node.on_definitions(normal(1, 1, 1))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("constants", [[1, 2, 3], []], ids=["stored", "fed"])
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_pad(mode, constants, dtype):
    fill = np.array(2**40 + 1 if dtype == "i8" else 1.5, dtype)
    for pads, axes in [([1, 0, 2, -2, 0, 1, -1, 3], None), ([2, 1, 0, 3], [-1, 2])]:
        runs = [[(x * 9).astype(dtype), pads, fill, axes] for x in IMAGES]
        check_node("Pad", *runs, constants=constants, mode=mode)


def test_pad_of_nothing_and_past_everything():
    check_node("Pad", [normal(2, 3), [0, -4, 0, 3]], [normal(2, 0), [0, 1, 1, 1]], [normal(0, 3), [0, 1, 0, 1]])
    with pytest.raises(OperatorError, match="need 4 or more elements left; got 2"):
        Node("Pad", [normal(5), [-3, 3]], mode="reflect").on_definitions(normal(5), [-3, 3])


PLACEMENTS = [name for name in get_args(Coordinates) if name != "tf_crop_and_resize"]


@pytest.mark.parametrize(("coordinates", "rounding"), [*product(PLACEMENTS, get_args(Rounding))])
def test_nearest_picks_onnxruntimes_pixel(coordinates, rounding):
    settings = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    rows = [np.arange(size, dtype="f4")[None] for size in (2, 6, 7, 14, 20, 26, 44, 224, 333)]
    by_size = Node("Resize", [rows[0], None, None, [1, 1]], **settings)
    by_scale = Node("Resize", [rows[0], None, np.float32([1, 1])], **settings)
    for x in rows:
        for size in (1, 3, 22, 46, 82, 100, 641):
            by_size.check(x, None, None, [1, size], compiled=False)
        for scale in (0.6, 0.7, 1.6, 2, 3, 3.3):
            by_scale.check(x, None, np.float32([1, scale]), compiled=False)


@pytest.mark.parametrize("coordinates", [name for name in PLACEMENTS if not name.startswith("tf_")])
@pytest.mark.parametrize(
    "filtering",
    [
        {"mode": "linear"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
    ],
)
def test_interpolation(coordinates, filtering):
    settings = filtering | {"coordinate_transformation_mode": coordinates}
    check_node("Resize", *with_images(None, np.float32([1, 1, 0.4, 1.7])), constants=[2], **settings)
    node = Node("Resize", [IMAGES[0], None, None, [5, 17]], axes=[3, 2], **settings)
    for x in IMAGES:
        node.check(x, None, None, [5, 17], compiled=False)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_crop_and_resize(mode):
    roi = np.float32([0, 0, 0.2, -0.3, 1, 1, 1.3, 0.8])
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, "mode": mode}
    check_node("Resize", *with_images(roi, None, [2, 3, 6, 8]), **settings)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy):
    check_node("Resize", *with_images(None, None, [5, 17]), axes=[2, 3], keep_aspect_ratio_policy=policy, mode="linear")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("constants", [[1], []], ids=["stored", "fed"])
def test_resizing_before_opset_11(mode, constants):
    check_node("Upsample", *with_images(np.float32([1, 1, 2, 1.6])), constants=constants, opset=9, mode=mode)
    check_node("Resize", *with_images(np.float32([1, 1, 0.6, 1.6])), constants=constants, opset=10, mode=mode)


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
def test_doubling_by_arithmetic_on_the_shape_takes_one_pass(coordinates):
    body = f"""
        k = Constant<value_ints=[1, 1, 2, 2]>()  s = Shape(x)  t = Mul(s, k)
        y = Resize<coordinate_transformation_mode="{coordinates}">(x, , , t)
    """
    init_net, net = imported("float[n,c,h,w] x", body)
    (ws := Workspace()).run(init_net)
    ws.feed("x", x := IMAGES[0])
    algorithms = [stage.algorithm for stage in explain(ws, net, created=True)]
    assert [name for name in algorithms if name != "TRANSPOSE"] == ["WINDOW"]
    np.testing.assert_array_equal(Predictor(init_net, net).run([x]), [x.repeat(2, axis=2).repeat(2, axis=3)])


def test_sizes_of_unknown_length():
    predictor = Predictor(*imported("float[n,c,h] x, int64[k] s", "y = Resize(x, , , s)"))
    x = normal(1, 2, 3)
    np.testing.assert_array_equal(predictor.run([x, np.array([1, 2, 6])]), [x.repeat(2, axis=2)])
