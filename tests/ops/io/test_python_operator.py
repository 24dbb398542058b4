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


def count_up(inputs, outputs):
    inputs[0].data[...] += 1


def test_what_it_writes_to_an_input_reaches_that_blob_and_no_other(device):
    net = core.Net("counting")
    with core.DeviceScope(device):
        workspace.FeedBlob("x", [1.0])
        net.Alias("x", "alias")
        net.Scale("x", "before", scale=10.0).Negative([], "negated")
        net.Python(count_up)(["x"], [])
        net.Scale("x", "after", scale=10.0)
    workspace.CreateNet(net)
    workspace.RunNet(net, 2)
    assert [x.item() for x in workspace.FetchBlobs(["x", "alias", "before", "after"])] == [3, 2, 20, 30]


def test_an_input_may_be_fed_and_an_output_starts_as_it_was():
    def f(inputs, outputs):
        inputs[0].feed(b"new")
        outputs[0].data[0] += 1

    workspace.blobs.update(text=b"old", counts=[5, 6])
    workspace.RunOperatorOnce(core.CreatePythonOperator(f, "text", "counts"))
    assert (workspace.FetchBlob("text"), workspace.FetchBlob("counts").tolist()) == (b"new", [6, 6])


def test_a_failed_run_takes_back_the_write_to_an_input():
    net = core.Net("failing")
    net.Python(count_up)(["i"], [])
    net.Gather(["table", "i"], "row")
    workspace.blobs.update(i=[0], table=[7.0])
    with pytest.raises(RuntimeError, match="got 1"):
        workspace.RunNetOnce(net)
    assert workspace.FetchBlob("i") == [0]


def test_in_a_predictor_a_write_to_a_weight_or_an_input_lasts_for_one_call():
    init_net, net = core.Net("init"), core.Net("predict")
    init_net.Const([10.0], "w")
    net.Python(count_up)(["w"], [])
    net.Python(count_up)(["x"], [])
    net.Mul(["x", "w"], "y")
    predictor = workspace.Predictor(init_net, net, inputs=["x"])
    x = np.float32([1])
    assert [predictor.run([x])[0].item(), predictor.run([x])[0].item(), x.item()] == [22, 22, 1]


@pytest.mark.parametrize(("indices", "message"), [([7], "must be from 0 to 2"), ([0, 1], "each of 2 gradients")])
def test_a_gradient_operator_with_wrong_indices_is_refused(indices, message, ws):
    (net := core.Net("net")).Python(print, print)(["x"], ["y"])
    ws.feed("x", 1.0)
    op = core.CreateOperator("PythonGradient", ["x"] * 3, "dx", arg=net.Proto().op[0].arg, grad_input_indices=indices)
    with pytest.raises(RuntimeError, match=message):
        ws.run(op)
