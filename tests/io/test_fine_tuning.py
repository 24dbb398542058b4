"""`trainable` finds a model's parameters, trains them as plain NumPy does, and gives the model back."""

import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


from minifw import brew, mobile_exporter, model_helper, optimizer, workspace  # noqa: E402
from minifw.io.fine_tuning import trainable  # noqa: E402

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((6, 3), "f4")
LABELS = np.int32([0, 1, 1, 0, 1, 0])
RATE, EPSILON = 0.5, 1e-5
SHAPES = {"body.w": (4, 3), "body.b": 4, "bn.scale": 4, "bn.bias": 4, "bn.mean": 4, "head.w": (5, 4), "head.b": 5}
WEIGHTS = {name: RANDOM.standard_normal(shape, "f4") for name, shape in SHAPES.items()} | {"bn.var": np.ones(4, "f4")}
STATISTICS = ["bn.mean", "bn.var"]
BATCH_NORMS = {
    "inference": 'n = BatchNormalization(h, "bn.scale", "bn.bias", "bn.mean", "bn.var")',
    "training": 'n, m, v = BatchNormalization<training_mode = 1>(h, "bn.scale", "bn.bias", "bn.mean", "bn.var")',
}


def model_of(ports, nodes, weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> model {ports} {{ {nodes} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def classifier(mode="inference"):
    nodes = f"""h = Gemm<transB = 1>(x, "body.w", "body.b")
        {BATCH_NORMS[mode]}
        scores = Gemm<transB = 1>(n, "head.w", "head.b")
        y = Softmax(scores)"""
    return model_of("(float[rows, 3] x) => (float[rows, 5] y)", nodes, WEIGHTS)


def take_a_step(model, x=X):
    model.AddGradientOperators([model.SoftmaxWithLoss([model.scores, "label"], ["probabilities", "loss"])[1]])
    optimizer.build_sgd(model, RATE)
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob(model.inputs[0], x)
    workspace.FeedBlob("label", LABELS)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net)


def probabilities(w, is_test=False):
    h = X.astype("f8") @ w["body.w"].T + w["body.b"]
    mean, var = (w["bn.mean"], w["bn.var"]) if is_test else (h.mean(axis=0), h.var(axis=0))
    powers = np.exp(((h - mean) / np.sqrt(var + EPSILON) * w["bn.scale"] + w["bn.bias"]) @ w["head.w"].T + w["head.b"])
    return powers / powers.sum(axis=1, keepdims=True)


def stepped(name, is_test=False):
    """By finite differences."""
    result = WEIGHTS[name].astype("f8")
    for index in np.ndindex(result.shape):
        losses = []
        for step in 1e-5, -1e-5:
            moved = WEIGHTS[name].astype("f8")
            moved[index] += step
            losses.append(-np.log(probabilities(WEIGHTS | {name: moved}, is_test)[range(6), LABELS]).mean())
        result[index] -= RATE * (losses[0] - losses[1]) / 2e-5
    return result


def run_onnx(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize("mode", BATCH_NORMS)
def test_a_step_with_batch_norm_and_the_way_back(mode):
    model = trainable(classifier(mode))
    assert (model.params, model.computed_params) == ([name for name in WEIGHTS if name not in STATISTICS], STATISTICS)
    assert model.weights == ["body.w", "head.w"]
    take_a_step(model)
    h = X @ WEIGHTS["body.w"].T + WEIGHTS["body.b"]
    expected = {name: stepped(name) for name in model.params}
    expected["bn.mean"] = 0.9 * WEIGHTS["bn.mean"] + 0.1 * h.mean(axis=0)
    expected["bn.var"] = 0.9 + 0.1 * h.var(axis=0, ddof=1)
    for name, wanted in expected.items():
        np.testing.assert_allclose(workspace.FetchBlob(name), wanted, atol=1e-5, err_msg=name)
    exported = model.to_onnx()
    assert exported.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "rows"
    for y in run_onnx(exported, X), workspace.Predictor(*model.inference_nets()).run([X])[0]:
        np.testing.assert_allclose(y, probabilities(expected, is_test=True), atol=1e-5)


def test_frozen_layers_stay_and_get_no_gradient():
    model = trainable(classifier("training"), frozen=["body.*", "bn.*"])
    take_a_step(model)
    assert (model.params, model.computed_params) == (["head.w", "head.b"], [])
    assert "body.w" not in model.grad_map
    for name, old in WEIGHTS.items():
        wanted = stepped(name, is_test=True) if name in model.params else old
        np.testing.assert_allclose(workspace.FetchBlob(name), wanted, atol=1e-5)


def test_frozen_statistics_leave_a_batch_norm_in_its_test_mode():
    take_a_step(trainable(classifier(), frozen=STATISTICS))
    np.testing.assert_allclose(workspace.FetchBlob("bn.scale"), stepped("bn.scale", is_test=True), atol=1e-5)


@pytest.mark.parametrize(
    ("head", "weights"),
    [
        ("y = Gemm<transB = 1>(x, w, b)", {"w": (5, 3), "b": 5}),
        ("h = MatMul(x, w) y = Add(h, b)", {"w": (3, 5), "b": 5}),
        ("y = MatMul(x, w)", {"w": (3, 5)}),
        ("t = Transpose<perm = [1, 0]>(w) y = MatMul(x, t)", {"w": (5, 3)}),
        (
            "a = Constant<value_ints = [2]>() i = Unsqueeze(x, a) c = Conv(i, w, b) y = Flatten(c)",
            {"w": (5, 3, 1), "b": 5},
        ),
    ],
)
def test_a_new_head(head, weights):
    arrays = {name: np.full(shape, 100, "f4") for name, shape in weights.items()}
    model = trainable(model_of("(float[n, 3] x) => (float[n, 5] y)", head, arrays), classes=2, frozen="*")
    assert model.params == [*weights]
    take_a_step(model)
    y = run_onnx(model.to_onnx(), X)
    assert y.shape == (6, 2) and abs(y).max() < 10


def test_constants_are_not_parameters():
    nodes = """centred = Sub(x, image_mean)
        half = Constant<value_floats = [0.5, 0.5, 0.25]>()
        scaled = Mul(centred, half)
        h = MatMul(scaled, w)
        masked = Add(h, mask)
        placed = Add(masked, positions)
        y = Mul(placed, val_3)"""
    weights = {"image_mean": X[0], "w": RANDOM.random((3, 16), "f4"), "mask": np.float32([0, -100] * 8)}
    weights |= {"positions": np.zeros(16, "f4"), "val_3": np.float32([2])}
    model = trainable(model_of("(float[n, 3] x) => (float[n, 16] y)", nodes, weights))
    assert model.params == ["w", "positions"]
    take_a_step(model)
    assert [*model.param_to_grad] == model.params


def test_dropout_is_on_in_training_and_off_afterwards():
    nodes = "h = MatMul(x, w) on = Constant<value = bool {1}>() r = Constant<value_float = 0.5>() y = Dropout(h, r, on)"
    model = trainable(model_of("(float[n, 3] x) => (float[n, 99] y)", nodes, {"w": RANDOM.random((3, 99), "f4")}))
    take_a_step(model)
    assert 0.35 < np.mean(workspace.FetchBlob("y") == 0) < 0.65
    np.testing.assert_allclose(run_onnx(model.to_onnx(), X), X @ workspace.FetchBlob("w"), atol=1e-5)


def test_a_caffe2_model():
    built = model_helper.ModelHelper("old")
    h = brew.spatial_bn(built, brew.fc(built, "x", "h", 3, 4), "n", 4, is_test=True)
    brew.fc(built, brew.dropout(built, brew.relu(built, h, h), "d", is_test=True), "y", 4, 7)
    workspace.RunNetOnce(built.param_init_net)
    model = trainable(*mobile_exporter.Export(workspace, built.net, built.params), classes=2)
    assert (model.params, model.computed_params) == (built.params, built.computed_params)
    take_a_step(model)
    assert workspace.Predictor(*model.inference_nets()).run([X])[0].shape == (6, 2)


def convolutions(biases, is_residual):
    nodes, x = [], "x"
    for i, bias in enumerate(biases):
        nodes.append(
            f'c{i} = Conv({x}, w{i}, "{bias}") h{i} = ' + (f"Add(c{i}, {x})" if is_residual else f"Relu(c{i})")
        )
        x = f"h{i}"
    weights = {f"w{i}": np.ones((2, 2, 1), "f4") for i in range(len(biases))} | dict.fromkeys(biases, X[0, :2])
    return model_of(f"(float[n, 2, 5] x) => (float[n, 2, 5] {x})", " ".join(nodes), weights)


@pytest.mark.parametrize("biases", [["onnx::Conv_194"], ["conv1.weight_bias"], [f"b{i}" for i in range(8)]])
def test_folded_batch_norm_is_warned_of(biases):
    with pytest.warns(UserWarning, match="folded.*optimize=False.*do_constant_folding=False"):
        trainable(convolutions(biases, is_residual=True))
    with warnings.catch_warnings(action="error"):
        trainable(convolutions(biases, is_residual=True), frozen="w*")
        trainable(convolutions([f"b{i}" for i in range(8)], is_residual=False))


@pytest.mark.parametrize(
    ("nodes", "options", "cause"),
    [
        ("y = MatMul(x, w)", {"frozen": ["v.*"]}, "'v.*' matches none of 'w'"),
        ("y = MatMul(x, w)", {"classes": 0}, "positive"),
        ("y = Mul(x, w)", {"classes": 2}, "no head"),
        ("h = MatMul(x, w) y = MatMul(h, w)", {"classes": 2}, "'w' is shared"),
    ],
)
def test_bad_options(nodes, options, cause):
    with pytest.raises(ValueError, match=cause):
        trainable(model_of("(float[3, 3] x) => (float[3, 3] y)", nodes, {"w": X[:3]}), **options)
