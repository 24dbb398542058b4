import numpy as np
import pytest
from minifw.initializers import ExternalInitializer
from minifw.model_helper import ModelHelper

from minifw import brew, core, workspace

pytestmark = pytest.mark.usefixtures("ws")

# A layer on a 2x4x6x6 input: its output's shape, and its parameters' shapes, in NCHW order.
LAYERS = {
    "conv": ({"dim_in": 4, "dim_out": 8, "kernel": 3}, (2, 8, 4, 4), {"y_w": (8, 4, 3, 3), "y_b": (8,)}),
    "group_conv": (
        {"dim_in": 4, "dim_out": 8, "kernel": [3, 1], "group": 4, "no_bias": True},
        (2, 8, 4, 6),
        {"y_w": (8, 1, 3, 1)},
    ),
    "conv_transpose": (
        {"dim_in": 4, "dim_out": 3, "kernel": 2, "stride": 2},
        (2, 3, 12, 12),
        {"y_w": (4, 3, 2, 2), "y_b": (3,)},
    ),
    "fc": ({"dim_in": 144, "dim_out": 5}, (2, 5), {"y_w": (5, 144), "y_b": (5,)}),
    "max_pool": ({"kernel": 2, "stride": 2}, (2, 4, 3, 3), {}),
    "average_pool": ({"global_pooling": True}, (2, 4, 1, 1), {}),
    "prelu": ({"num_channels": 4}, (2, 4, 6, 6), {"y_slope": (4,)}),
    "lrn": ({"size": 3, "alpha": 0.1, "beta": 0.75}, (2, 4, 6, 6), {}),
    "spatial_bn": ({"dim_in": 4}, (2, 4, 6, 6), dict.fromkeys(["y_s", "y_b", "y_rm", "y_riv"], (4,))),
    "instance_norm": ({"dim_in": 4}, (2, 4, 6, 6), {"y_s": (4,), "y_b": (4,)}),
    "spatial_gn": ({"dim_in": 4, "group": 2}, (2, 4, 6, 6), {"y_s": (4,), "y_b": (4,)}),
    "dropout": ({"is_test": False}, (2, 4, 6, 6), {}),
    **dict.fromkeys(["relu", "tanh", "sigmoid", "softmax", "sum", "concat"], ({}, (2, 4, 6, 6), {})),
}


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_run_and_have_gradients(name, order):
    def ordered(shape):
        return (shape[0], *shape[2:], shape[1]) if order == "NHWC" and len(shape) == 4 else shape

    arguments, shape, params = LAYERS[name]
    model = ModelHelper(arg_scope={"order": order, "use_cudnn": True, "cudnn_exhaustive_search": True})
    y = getattr(brew, name)(model, "x", "y", **arguments)
    model.AddGradientOperators([y])
    workspace.FeedBlob("x", np.ones(ordered((2, 4, 6, 6)), np.float32))
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    assert workspace.FetchBlob(y).shape == ordered(shape)
    assert {p: workspace.FetchBlob(p).shape for p in model.GetAllParams()} == {p: ordered(s) for p, s in params.items()}
    assert model.param_to_grad == {p: f"{p}_grad" for p in model.params}


def test_layer_norm_and_iter():
    model = ModelHelper()
    y, mean, _ = brew.layer_norm(model, "x", "y", 2, epsilon=0.0, initial_scale=3, initial_bias=1)
    counter = brew.iter(model, "count")
    workspace.FeedBlob("x", [[1.0, 5.0]])
    for net in (model.param_init_net, model.net, model.net):
        workspace.RunNetOnce(net)
    assert [blob.tolist() for blob in workspace.FetchBlobs([y, mean, counter])] == [[[-2, 4]], [[3]], [2]]


def test_parameters_are_tagged_and_scoped():
    model = ModelHelper()
    for name in ("a", "ab"):
        with core.NameScope(name):
            brew.spatial_bn(model, brew.fc(model, "x", "fc", 2, 2), "bn", 2)
    assert model.GetParams("a") == ["a/fc_w", "a/fc_b", "a/bn_s", "a/bn_b"]
    assert (model.weights[:2], model.biases[:2]) == (["a/fc_w", "a/bn_s"], ["a/fc_b", "a/bn_b"])
    with core.NameScope("ab"):
        assert model.GetComputedParams() == ["ab/bn_rm", "ab/bn_riv"]


def test_parameters_are_shared_on_request():
    model = ModelHelper()
    brew.fc(model, "x", "y", 2, 2, weight_init=("ConstantFill", {"value": 3.0}))
    shared = {"WeightInitializer": ExternalInitializer, "BiasInitializer": ExternalInitializer}
    brew.fc(model, "x", "y", 2, 2, **shared)
    brew.fc(twin := ModelHelper(param_model=model), "x", "y", 2, 2)
    assert twin.params == ["y_w", "y_b"]
    assert len(model.InitProto().op) == 2
    with pytest.raises(ValueError, match=r"\(2, 2\), so it cannot be shared as \(3, 2\)"):
        brew.fc(model, "x", "y", 2, 3, **shared)
    brew.fc(test := ModelHelper(init_params=False), "x", "y", 2, 2)
    assert (test.params, len(test.InitProto().op)) == (["y_w", "y_b"], 0)


def test_registered_helpers_take_defaults_from_scopes(monkeypatch):
    monkeypatch.setattr(brew, "describe", None, raising=False)  # so that it is removed afterwards
    del brew.describe

    @brew.Register
    def describe(model, size=0, order="", colour=""):
        return size, order, colour

    model = ModelHelper(arg_scope={"order": "NHWC", "use_cudnn": False})
    with brew.arg_scope(brew.describe, size=1, colour="red"), brew.arg_scope([brew.describe], colour="blue"):
        assert brew.describe(model) == (1, "NHWC", "blue")
        assert brew.describe(model, 2, order="NCHW") == (2, "NCHW", "blue")
    assert brew.describe(model) == describe(model) == (0, "NHWC", "")
    with pytest.raises(AttributeError, match="already has 'describe'"):
        brew.Register(describe)
