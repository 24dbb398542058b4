import numpy as np
import pytest

from minifw import core, workspace

pytestmark = pytest.mark.usefixtures("ws")


def cube(inputs, outputs):
    outputs[0].reshape(inputs[0].shape)
    outputs[0].data[...] = inputs[0].data ** 3


def differentiate(grad_f, inputs=("x",), **options):
    net = core.Net("cubed")
    y = net.Python(cube, grad_f, **options)(inputs, "y")
    gradients = net.AddGradientOperators([y])
    workspace.blobs.update(x=[1.0, 2.0], label=[7])
    workspace.RunNetOnce(net)
    return {x: workspace.FetchBlob(dx).tolist() for x, dx in gradients.items()}


def test_the_gradient_gets_inputs_outputs_and_output_gradients():
    def grad_f(inputs, outputs):
        x, _, y, dy = (tensor.data for tensor in inputs)
        outputs[0].feed(3 * y / x * dy)

    assert differentiate(grad_f, ["x", "label"], grad_input_indices=[0]) == {"y": [1, 1], "x": [3, 12]}


@pytest.mark.parametrize(
    ("grad_f", "message"),
    [
        (None, "give net.Python a grad_f"),
        (lambda _, outputs: None, "did not fill the gradient of 'x'"),
        (lambda _, outputs: outputs[0].feed([1.0]), r"'x' needs the shape \(2,\); grad_f gave \(1,\)"),
        (lambda _, outputs: 1 / 0, "PythonGradient.*ZeroDivisionError"),
    ],
)
def test_bad_gradients_are_refused(grad_f, message):
    with pytest.raises(RuntimeError, match=message):
        differentiate(grad_f)


def test_it_may_work_in_place_and_sees_every_blob_up_to_date():
    def add_hidden(inputs, outputs, ws):
        outputs[0].data[...] += ws.blobs["hidden"].fetch()
        outputs[1].init([2], core.DataType.INT32)

    net = core.Net("in place")
    net.Scale("x", "hidden", scale=2.0).Scale([], "y", scale=5.0)
    net.Python(add_hidden, pass_workspace=True)("y", ["y", "zeros"])
    workspace.FeedBlob("x", [1.0, 2.0])
    workspace.CreateNet(net)
    workspace.RunNet(net)
    assert workspace.FetchBlob("y").tolist() == [12, 24]
    np.testing.assert_array_equal(workspace.FetchBlob("zeros"), np.zeros(2, np.int32), strict=True)


def test_on_a_gpu_it_gets_numpy_arrays_and_its_outputs_go_back(cuda):
    net = core.Net("on a GPU")
    with core.DeviceScope(cuda):
        workspace.FeedBlob("x", [2.0])
        net.Python(cube)("x", "y").Negative([], "z")
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("z") == [-8]


def test_a_net_from_elsewhere_cannot_name_a_function():
    core.CreatePythonOperator(cube, "x", "y")
    with pytest.raises(RuntimeError, match="not in this process"):
        workspace.RunOperatorOnce(core.CreateOperator("Python", "x", "y", token="cube"))
