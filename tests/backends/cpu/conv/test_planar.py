"""Convolution from NCHW to NCHW, and the choice of it."""

import numpy as np
import pytest
from helpers.convolution_reference import Convolution
from helpers.recordings import run
from hypothesis import given, settings
from hypothesis import strategies as st

from minifw import core
from minifw.codegen import target
from minifw.workspace.explaining import explain


def planned(net, **inputs):
    ws = run([], inputs)
    ws.create_net(net).run()
    return ws, explain(ws, net.Name())


@pytest.mark.parametrize("name", ["host", "avx2", "sse4"])
@settings(max_examples=max(settings.default.max_examples // 2, 1))
@given(seed=st.integers(0, 2**32), dtype=st.sampled_from("ffd"))
def test_a_layer_with_its_epilogue_matches_the_reference(name, seed, dtype):
    if not target.runs_here(chosen := target.named(name, checked=True)):
        pytest.skip(f"this processor cannot run {name}")
    rng = np.random.default_rng(seed)
    (batch, group), (channels, filters) = rng.integers(1, 4, 2), rng.choice([1, 2, 7, 35], 2)
    kernel, strides, dilations, pads = rng.integers(1, 5, 2), *rng.integers(1, 5, (2, 2)), rng.integers(0, 5, 4)
    if seed % 4 == 0:
        kernel, strides, pads = kernel**0, strides**0, pads * 0
    sizes = np.maximum(dilations * (kernel - 1) + 1 - pads[:2] - pads[2:], 1) + rng.integers(4, [20, 40])
    reference = Convolution(strides.tolist(), pads.tolist(), dilations.tolist(), int(group))
    x, w = rng.normal(size=(batch, group * channels, *sizes)), rng.normal(size=(group * filters, channels, *kernel))
    y = reference.forward(x, w, b := rng.normal(size=len(w)))
    arrays = {"x": x, "w": w, "b": b, "other": rng.normal(size=y.shape), "gate": rng.normal(size=(*y.shape[:2], 1, 1))}

    net = core.Net("net")
    net.Conv(["x", "w", "b"], "y", engine="PLANAR", **reference.arguments(w))
    net.Sum([net.Mul(["y", "gate"], "y"), "other"], "y").Relu([], "y")
    with target.using(chosen):
        ws, [stage] = planned(net, **{name: array.astype(dtype) for name, array in arrays.items()})
    assert (stage.algorithm, stage.operators) == ("PLANAR", ("Conv", "Mul", "Sum", "Relu"))
    expected = np.maximum(y * arrays["gate"] + arrays["other"], 0)
    np.testing.assert_allclose(ws.fetch("y"), expected, atol=(1e-5 if dtype == "f" else 1e-13) * np.abs(y).max())


def test_dropout_in_the_epilogue_draws_what_its_definition_draws():
    masks = []
    for engine in ("PLANAR", "NUMPY"):
        net = core.Net("net")
        net.Conv(["x", "w"], "y", kernel=1, engine=engine)
        net.Dropout("y", ["z", "mask"], is_test=False, engine=engine)
        net.Proto().device_option.random_seed = 1
        masks.append(planned(net, x=np.ones((3, 2, 9, 11), "f"), w=np.ones((5, 2, 1, 1), "f"))[0].fetch("z"))
    assert set(masks[0].flat) == {0, 4}
    np.testing.assert_array_equal(*masks)


@pytest.mark.parametrize(("layers", "chosen"), [(1, True), (2, False)])
def test_it_is_chosen_only_for_a_layer_that_stands_alone(layers, chosen):
    net, x = core.Net("net"), "x"
    for i in range(layers):
        x = net.Conv([x, "w"], f"y{i}", kernel=1, group=4)
    _, stages = planned(net, x=np.ones((2, 12, 60, 60), "f"), w=np.ones((12, 3, 1, 1), "f"))
    algorithms = {stage.algorithm for stage in stages}
    assert ("PLANAR" in algorithms, "TRANSPOSE" in algorithms) == (chosen, not chosen)
