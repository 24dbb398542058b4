"""With Winograd's method too, an output depends on what it reads."""

from typing import NamedTuple

import numpy as np
import pytest
from helpers.convolution_reference import Convolution

from minifw import core, workspace
from minifw.backends.cpu.conv.winograd import convolution
from minifw.codegen import target
from minifw.compiler.trace.tracer import Tracer

nan, inf = np.nan, np.inf


class Layer(NamedTuple):
    channels: int
    filters: int
    kernel: int = 3
    side: int = 14
    stride: int = 1
    dilation: int = 1
    group: int = 1
    dtype: str = "f4"

    @property
    def reference(self):
        pad = self.kernel // 2 * self.dilation
        return Convolution([self.stride] * 2, [pad] * 4, [self.dilation] * 2, self.group)

    def operands(self):
        """x, w and dy. An ordinary output is about 1."""
        rng, depth = np.random.default_rng(0), self.channels // self.group
        x = rng.standard_normal((2, self.channels, self.side, self.side + 3))
        w = rng.standard_normal((self.filters, depth, self.kernel, self.kernel)) / self.kernel / depth**0.5
        return [a.astype(self.dtype) for a in (x, w, rng.standard_normal(self.reference.output_shape(x, w)))]

    def run(self, kind, inputs, outputs=1, trained=False, **arguments):
        """If the filter is `trained`, the net writes it, so it cannot be prepared."""
        ws, net = workspace.Workspace(), core.Net("layer")
        names, results = [f"x{i}" for i in range(len(inputs))], [f"y{i}" for i in range(outputs)]
        getattr(net, kind)(names, results, engine="WINOGRAD", **self.reference.arguments(inputs[1]), **arguments)
        if trained:
            net.Negative("x1", "x1")
        net.AddExternalOutput(*results)
        for name, array in zip(names, inputs, strict=True):
            ws.feed(name, array)
        running = ws.create_net(net)
        assert any("F(" in stage.detail for stage in workspace.explaining.explain(ws, running.name))
        running.run()
        return [ws.fetch(name) for name in results]


LAYERS = [
    Layer(32, 24),
    Layer(70, 200, side=6),  # several slabs, and tiles that are transformed once for all tasks
    Layer(20, 18, side=40),  # a filter that is transformed beforehand
    Layer(20, 16, kernel=5),
    Layer(8, 16, kernel=7),
    Layer(3, 32, kernel=7, side=31, stride=2),  # blocks of pixels, under a filter that is padded with zeros
    Layer(16, 16, dilation=2),
    Layer(48, 48, group=3),
    Layer(16, 16, dtype="f8"),
]
every_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: "-".join(map(str, layer)))


@pytest.fixture(autouse=True)
def checked():
    with target.using(target.named(checked=True)), np.errstate(all="ignore"):
        yield


def assert_like(got, expected, tolerance=1e-3):
    """NaN and infinity in their places, and the rest within the tolerance, or for large numbers within rounding."""
    np.testing.assert_allclose(got, expected, rtol=1e-3, atol=tolerance)


def spoilt(x, values, seed=1):
    """With each of the values in a pixel of one channel. The first is in a corner."""
    rng, x = np.random.default_rng(seed), x.copy()
    for i, value in enumerate(values):
        x[(*rng.integers(x.shape[:2]), *rng.integers(x.shape[2:]) * bool(i))] = value
    return x


@every_layer
@pytest.mark.parametrize("trained", [False, True])
def test_nan_and_infinity_stay_in_their_windows(layer, trained):
    x, w, _ = layer.operands()
    x = spoilt(x, [inf, nan, -inf, -3.4e38])
    assert_like(*layer.run("Conv", [x, w], trained=trained), layer.reference.forward(x, w))


@every_layer
def test_nan_and_infinity_stay_in_their_windows_in_both_gradients(layer):
    x, w, dy = layer.operands()
    x, wild = spoilt(x, [nan, inf, -inf]), spoilt(dy, [inf, nan, -inf, 0.9 * np.finfo(dy.dtype).max])
    if layer.group == 1:
        assert_like(*layer.run("ConvBackwardFilter", [x, w, dy]), layer.reference.gradients(x, w, dy)[1])
    if layer.stride == 1:
        assert_like(*layer.run("ConvBackwardData", [x, w, wild]), layer.reference.gradients(x, w, wild)[0])


@pytest.mark.parametrize("layer", [Layer(32, 24), Layer(200, 200, side=6), LAYERS[5]])
def test_a_filter_gradient_keeps_the_infinities_of_dy(layer):
    x, w, dy = layer.operands()
    dy[1, 3, 3, 3], dy[0, 5, 2, 4] = inf, nan
    x = spoilt(x, [-inf])
    assert_like(*layer.run("ConvBackwardFilter", [x, w, dy]), layer.reference.gradients(x, w, dy)[1])


@pytest.mark.parametrize("trained", [False, True])
def test_a_weight_that_would_overflow_the_transforms(trained):
    x, w, dy = (layer := Layer(32, 24)).operands()
    x[:, 3], dy[:, 2], w[2, 3, 1, 1] = 0, 0, 3.4e38
    assert_like(*layer.run("Conv", [x, w], trained=trained), layer.reference.forward(x, w))
    assert_like(*layer.run("ConvBackwardData", [x, w, dy], trained=trained), layer.reference.gradients(x, w, dy)[0])


def with_holes(w):
    """Each filter reads some of its taps with weights of 0."""
    return w * (np.random.default_rng(2).random((len(w), 1, *w.shape[2:])) > 0.4) * w.dtype.type(0.6**-0.5)


@every_layer
@pytest.mark.parametrize("where", ["element", "pixel", "most of the image"])
def test_no_pixel_disturbs_an_output_that_gives_it_no_weight(layer, where):
    x, w, _ = layer.operands()
    w, no_data = with_holes(w), np.zeros(x.shape, bool)
    if where == "most of the image":
        no_data[:, :, np.add.outer(*map(np.arange, x.shape[2:])) > layer.kernel + 1] = True
    else:
        no_data[:, slice(1 if where == "element" else None), 3::7, 2::9] = True
    reference = layer.reference
    clean = reference.forward(x, w)
    untouched = (reference.forward(no_data, abs(w)) == 0) & (reference.forward(~no_data, abs(w)) > 0)
    assert untouched.any()
    for value in (30, 100, 300, 1000, 3000, -9999, 1e5, 1e10, 1e25, -3.4e38):
        [y] = layer.run("Conv", [np.where(no_data, x.dtype.type(value), x), w])
        assert abs(y - clean)[untouched].max() < 1e-3, value


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_guard_follows_the_units_of_each_channel(scale):
    """A channel of large numbers and small weights hides no outlier in another."""
    x, w, _ = (layer := Layer(32, 24)).operands()
    x[:, 1:], w[:, 1:] = x[:, 1:] * scale, w[:, 1:] / scale
    x[0, 0, 5, 5], x[1, 1, 6, 6] = 1e5, 1e5 * scale
    assert_like(*layer.run("Conv", [x, w]), layer.reference.forward(x, w))


@pytest.mark.parametrize("value", [-9999, -3.4e38])
def test_no_data_in_a_channel_that_has_no_weight(value):
    x, w, _ = (layer := Layer(32, 24)).operands()
    x[0, 5, 4:8, 4:8], w[:, 5] = value, 0
    assert_like(*layer.run("Conv", [x, w]), layer.reference.forward(x, w))


def test_a_loud_filter_hides_no_outlier_from_the_others():
    x, w, _ = (layer := Layer(32, 24)).operands()
    w[0, :16] *= 1e5
    w[0, 16:], x[0, 16:, 5, 5] = 0, -1e5
    assert_like(layer.run("Conv", [x, w])[0][:, 1:], layer.reference.forward(x, w)[:, 1:])


def test_an_image_that_is_wider_than_a_task():
    _, w, _ = (layer := Layer(16, 16)).operands()
    x = spoilt(np.random.default_rng(0).standard_normal((1, 16, 9, 1100), "f"), [nan, 1e9, inf, -1e9] * 10)
    assert_like(*layer.run("Conv", [x, w]), layer.reference.forward(x, w))


def test_a_transposed_convolution_is_a_forward_pass():
    x, w, dy = (layer := Layer(24, 32)).operands()
    dy[0, 0, 5, 5] = 1e9
    assert_like(*layer.run("ConvTranspose", [dy, w]), layer.reference.gradients(x, w, dy)[0])


@every_layer
@pytest.mark.parametrize("trained", [False, True])
def test_a_filter_of_whole_numbers_is_exact(layer, trained):
    x, w, dy = (np.round(a * 3 / a.std()) for a in layer.operands())
    if layer.stride == 1:
        [dx] = layer.run("ConvBackwardData", [x, w, dy], trained=trained)
        np.testing.assert_array_equal(dx, layer.reference.gradients(x, w, dy)[0])
    w[:-1] += 0.1  # one is enough, and it may start with many zeros
    w[-1, :-1] = 0
    [y] = layer.run("Conv", [x, w], trained=trained)
    np.testing.assert_array_equal(y[:, -1], layer.reference.forward(x, w)[:, -1])


def test_an_epilogue_reduces_what_was_computed_directly(ws):
    x, w, _ = (layer := Layer(32, 24)).operands()
    x[0, :, 5, 5] = 1e9
    net = core.Net("smallest")
    net.Conv(["x", "w"], "y", kernel=3, pad=1, engine="WINOGRAD").Abs([], "size").ReduceMin([], "least", axes=[0, 2, 3])
    ws.feed("x", x), ws.feed("w", w)
    ws.create_net(net).run()
    assert_like(ws.fetch("least").ravel(), abs(layer.reference.forward(x, w)).min(axis=(0, 2, 3)), 1e-5)


@pytest.mark.parametrize("name", ["avx2", "sse4"])
@pytest.mark.parametrize("layer", [LAYERS[1], LAYERS[5]])
def test_narrower_vectors(name, layer):
    if not target.runs_here(narrow := target.named(name, checked=True)):
        pytest.skip(f"this processor cannot run {name}")
    x, w, dy = layer.operands()
    x = spoilt(x, [inf, nan, 1e10])
    with target.using(narrow):
        assert_like(*layer.run("Conv", [x, w]), layer.reference.forward(x, w))
        [dw] = layer.run("ConvBackwardFilter", [x := np.where(x == 1e10, 1, x), w, dy])
    assert_like(dw, layer.reference.gradients(x, w, dy)[1])


@pytest.mark.parametrize("layer", [LAYERS[0], LAYERS[5], LAYERS[7]])
def test_the_guard_leaves_ordinary_data_to_winograd(layer, monkeypatch):
    """Rectified pixels, a dead filter and pruned weights give the bits of a kernel that has no limit."""
    x, w, _ = layer.operands()
    x, w = np.maximum(x, 0), with_holes(w)
    w[1] = 0
    [guarded] = layer.run("Conv", [x, w])
    monkeypatch.setattr(convolution, "widest_range", lambda *_: 1e-9)
    [direct] = layer.run("Conv", [x, w])
    monkeypatch.setattr(convolution, "widest_range", lambda *_: None)
    monkeypatch.setattr(
        convolution, "gains", lambda p, w: Tracer(w.tape).zeros(layer.channels * layer.stride**2, w.dtype)
    )
    np.testing.assert_array_equal(guarded, *layer.run("Conv", [x, w]))
    assert (guarded != direct).mean() > 0.5
