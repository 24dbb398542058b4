"""The spellings of a window. The shapes of loaded operators are those that Caffe2 gives."""

import numpy as np
import pytest

from minifw import core, utils
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.testing import hypothesis_test_util as hu

kit, CPU = hu.HypothesisTestCase(), hu.cpu_do
X = np.ones((1, 1, 7, 7), np.float32)
UNREAD = [
    ({"stride_h": 2}, 5),
    ({"dilation_w": 2}, 5),
    ({"pad_t": 2, "pad_l": 1, "pad_b": 1}, 5),
    ({"pads": 1}, 5),
    ({"strides": 2}, 5),
    ({"stride": 1, "stride_h": 2, "stride_w": 2}, 5),
    ({"stride": 1, "strides": [2, 2]}, 3),
    ({"pad": 1, "pads": [0, 0, 0, 0]}, 5),
    ({"pad": 1, "pad_t": 0, "pad_l": 0, "pad_b": 0, "pad_r": 0}, 7),
]


def loaded(kind, **arguments):
    return OperatorDef(type=kind, input=["X"], output=["Y"], arg=[utils.MakeArgument(*a) for a in arguments.items()])


@pytest.mark.parametrize(("arguments", "side"), UNREAD)
def test_a_loaded_operator_ignores_what_caffe2_ignores(arguments, side):
    [y] = hu.runOpOnInput(CPU, loaded("MaxPool", kernel=3, **arguments), [X])
    assert y.shape == (1, 1, side, side)


@pytest.mark.parametrize("arguments", [arguments for arguments, _ in UNREAD])
def test_building_refuses_what_would_be_ignored(arguments):
    with pytest.raises(RuntimeError, match=r"would be ignored; give|takes a list; for one number use"):
        core.CreateOperator("MaxPool", "X", "Y", kernel=3, **arguments)


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({"stride_h": 2}, (1, 9, 3, 5)),
        ({"kernel_h": 2}, (1, 6, 6, 5)),
        ({"stride": 2, "stride_h": 1, "stride_w": 1}, (1, 9, 5, 5)),
        ({"pad": 1, "pad_t": 3}, (1, 9, 9, 7)),
        ({"strides": [1, 2], "pads": [1, 0, 0, 2]}, (1, 9, 6, 4)),
    ],
)
def test_im2col_reads_each_side_alone(arguments, shape):
    [y] = hu.runOpOnInput(CPU, core.CreateOperator("Im2Col", "X", "Y", kernel=3, **arguments), [X])
    assert y.shape == shape


@pytest.mark.parametrize("kind", ["Conv", "MaxPool", "AveragePool"])
def test_same_padding_centres_windows_that_are_far_apart(kind):
    inputs = [np.arange(1, 65, dtype=np.float32).reshape(1, 1, 8, 8), np.ones((1, 1, 1, 1), np.float32)]
    op = core.CreateOperator(kind, ["X", "W"] if kind == "Conv" else "X", "Y", kernel=1, stride=4, legacy_pad=2)
    dx = np.where(np.isin(inputs[0], [10, 14, 42, 46]), inputs[0], 0)
    kit.assertReferenceChecks(
        CPU, op, inputs, lambda *_: [[[[[10, 14], [42, 46]]]]], output_to_grad="Y", grad_reference=lambda *_: [dx]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel": 3, "stride": 0}, "stride must be from 1"),
        ({"kernel": 3, "dilations": [1, 0]}, "dilation must be from 1"),
        ({"kernel": 3, "pad": -1}, "pad must be from 0"),
        ({"kernel": 3, "stride": 1 << 40}, "stride must be from 1 to 16777216"),
        ({"kernel": 0}, "kernel must be at least 1"),
        ({"kernel_h": 3}, "it needs 'kernel'"),
        ({"kernel": 3, "pads": [1, 1]}, "2-D images need 4 values of pad"),
        ({"kernel": 3, "legacy_pad": 4}, "'legacy_pad' must be one of"),
    ],
)
def test_impossible_arguments_are_refused(arguments, message):
    kit.assertRunOpRaises(CPU, loaded("Im2Col", **arguments), [X], exception=RuntimeError, regexp=message)
