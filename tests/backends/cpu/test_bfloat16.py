"""Products that round their factors to bfloat16 and sum in float32."""

import numpy as np
import pytest
from helpers.convolution_reference import Convolution, in_order
from helpers.narrow import ZEN4, checked, planned, random_layer, with_bfloat16
from helpers.random_nets import RandomNet
from helpers.recordings import run
from hypothesis import example, given, settings
from hypothesis import strategies as st

from minifw import core
from minifw.codegen import compiler, target
from minifw.workspace import Predictor
from minifw.workspace.explaining import explain


def rounded(x):
    """To 8 significant bits, with ties to even."""
    fraction, exponent = np.frexp(np.asarray(x, "d"))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def assert_is_product(ws, stages, name, function, *factors):
    """Of the factors as Explain says that they are taken."""
    if any("bfloat16" in stage.detail for stage in stages if name in stage.outputs):
        factors = map(rounded, factors)
    expected = function(*factors)
    np.testing.assert_allclose(ws.fetch(name), expected, rtol=0, atol=1e-5 * abs(expected).max())


@given(seed=st.integers(0, 2**32))
def test_a_direct_convolution_and_its_gradients(seed):
    rng = np.random.default_rng(seed)
    reference, x_shape, w_shape = random_layer(rng)
    x, w = (rng.standard_normal(shape, "f") for shape in (x_shape, w_shape))
    dy = rng.standard_normal(reference.output_shape(x, w), "f")
    order = rng.choice(["NCHW", "NHWC"])
    net = core.Net("net")
    arguments = {"order": order, "engine": "DIRECT", **reference.arguments(w)}
    net.Conv(["x", "w"], "y", **arguments)
    net.ConvBackwardData(["x", "w", "dy"], "dx", **arguments)
    net.ConvBackwardFilter(["x", "w", "dy"], "dw", **arguments)
    with with_bfloat16():
        ws, stages = planned(net, "bfloat16", x=in_order(x, order), w=in_order(w, order), dy=in_order(dy, order))
    assert_is_product(ws, stages, "y", lambda x, w: in_order(reference.forward(x, w), order), x, w)
    assert_is_product(ws, stages, "dx", lambda w, dy: in_order(reference.gradients(x, w, dy)[0], order), w, dy)
    assert_is_product(ws, stages, "dw", lambda x, dy: in_order(reference.gradients(x, w, dy)[1], order), x, dy)


@given(seed=st.integers(0, 2**32), trans_a=st.booleans(), trans_b=st.booleans(), batch=st.sampled_from([(), (3,)]))
def test_a_matrix_product(seed, trans_a, trans_b, batch):
    rng = np.random.default_rng(seed)
    m, k, n = rng.choice([17, 32, 65, 301], 3)
    a, b = rng.standard_normal((*batch, m, k), "f"), rng.standard_normal((*batch, k, n), "f")
    net = core.Net("net")
    net.BatchMatMul(["a", "b"], "y", trans_a=trans_a, trans_b=trans_b)
    with with_bfloat16():
        ws, stages = planned(net, "bfloat16", a=a.mT.copy() if trans_a else a, b=b.mT.copy() if trans_b else b)
    assert (batch and (trans_a or k % 2)) or any("bfloat16" in stage.detail for stage in stages)
    assert_is_product(ws, stages, "y", np.matmul, a, b)


def convolution_net():
    net = core.Net("net")
    net.Conv(["x", "w"], "y", pad=1, engine="DIRECT")
    return net


ARRAYS = {"x": np.full((1, 32, 4, 4), 1 + 2**-10, "f"), "w": np.ones((32, 32, 3, 3), "f")}


@pytest.mark.parametrize(("precision", "term"), [(None, 1 + 2**-10), ("float32", 1 + 2**-10), ("bfloat16", 1)])
def test_only_a_request_rounds(precision, term):
    net = convolution_net()
    with with_bfloat16():
        [y] = Predictor(core.Net("init"), net, inputs=[*ARRAYS], precision=precision).run(ARRAYS)
    assert (y.dtype, y[0, 0, 1, 1]) == ("f4", 9 * 32 * term)
    assert net.Proto().op[0].engine == "DIRECT"


def test_another_processor_says_that_it_runs_in_float32():
    with checked("sse4"):
        ws, stages = planned(convolution_net(), "bfloat16", **ARRAYS)
    assert [stage.detail for stage in stages if stage.algorithm == "DIRECT"] == ["float32"]
    assert ws.fetch("y")[0, 0, 1, 1] == 9 * 32 * (1 + 2**-10)


def test_another_precision_is_refused():
    with pytest.raises(ValueError, match="precision must be 'float32' or 'bfloat16'; got 'bf16'"):
        planned(convolution_net(), "bf16", **ARRAYS)


@pytest.mark.parametrize(("channels", "filters", "size"), [(256, 256, 7), (192, 160, 13), (128, 128, 3)])
def test_winograd_is_exact_on_small_integers_and_keeps_an_infinity_to_its_windows(channels, filters, size):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 10, (1, channels, size, size)).astype("f")
    w = rng.integers(1, 8, (filters, channels, 3, 3)).astype("f")
    x[0, 1, 0, 0] = np.inf
    net = core.Net("net")
    net.Conv(["x", "w"], "y", pad=1, engine="WINOGRAD")
    with with_bfloat16():
        ws, stages = planned(net, "bfloat16", x=x, w=w)
    assert "F(2x2, 3x3), bfloat16 pairs" in [stage.detail for stage in stages]
    np.testing.assert_array_equal(ws.fetch("y"), Convolution([1, 1], [1] * 4, [1, 1]).forward(x, w))


@pytest.mark.parametrize(
    ("processor", "operator", "dtype", "instruction"),
    [
        (ZEN4, "Conv", "f4", "vdpbf16ps"),
        (ZEN4, "ConvInteger", "i1", "vpdpbusd"),
        (target.named("neon"), "ConvInteger", "i1", "mla"),
    ],
)
def test_the_kernels_compile_for_other_processors(processor, operator, dtype, instruction, monkeypatch):
    monkeypatch.setattr(compiler, "address_of", lambda function: 0)
    net = core.Net("net")
    getattr(net, operator)(["x", "w"], "y", pad=1)
    ws = run([], {name: x.astype(dtype) for name, x in ARRAYS.items()})
    with target.using(processor):
        stages = explain(ws, ws.create_net(net, precision="bfloat16").name)
    functions = [function for stage in stages for function in stage.functions]
    for function in functions:
        functions += function.callees
    assert any(instruction in compiler.assembly(function) for function in functions)


def test_attention_rounds_its_weights_within_its_phases():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 3, 150, 32), "f")
    net = core.Net("net")
    net.BatchMatMul([net.BatchMatMul(["q", "k"], "scores", trans_b=1).Softmax([], "weights", axis=3), "v"], "y")
    with with_bfloat16():
        ws, stages = planned(net, "bfloat16", q=q, k=k, v=v)
        assert stages[-1].detail.endswith("phases, bfloat16 pairs")
        assert_is_product(ws, stages, "scores", np.matmul, q, k.mT)
        assert_is_product(ws, stages, "y", np.matmul, ws.fetch("weights"), v)


@settings(max_examples=max(settings.default.max_examples // 8, 1))
@given(seed=st.integers(0, 2**32))
@example(seed=707)  # a kernel with vectors of several registers
def test_a_blob_has_the_same_bits_stored_and_replayed(seed):
    model = RandomNet(seed, training=True)
    names = sorted({name for op in model.net.Proto().op for name in op.output})
    storing = model.net.Clone("storing")
    storing.Proto().external_output.extend(names)
    with with_bfloat16():
        replayed, stored = (planned(net, "bfloat16", **model.arrays)[0] for net in (model.net, storing))
        for name in names:
            np.testing.assert_array_equal(replayed.fetch(name), stored.fetch(name), name)
