"""The kernels for regions against the definitions, where maxima tie and regions leave the image."""

import numpy as np
import pytest

from minifw import core, workspace
from minifw.codegen import target


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("RoIPool", {}),
        ("RoIAlign", {}),
        ("RoIAlign", {"aligned": 1, "sampling_ratio": 3}),
        ("RoIAlign", {"mode": "max"}),
        ("RoIAlign", {"mode": "max", "aligned": 1, "sampling_ratio": 2}),
    ],
)
@pytest.mark.parametrize("channels", [3, 37])
def test_results_and_gradients(kind, arguments, channels):
    rng = np.random.default_rng(0)
    corners = np.sort(rng.integers(-8, 30, (40, 2, 2)), axis=1).reshape(40, 4) / 2
    arrays = {
        "x": rng.integers(-2, 3, (2, channels, 9, 11)),
        "rois": np.column_stack([rng.integers(2, size=40), corners]),
        "dy": rng.normal(size=(40, channels, 2, 4)),
    }
    results = []
    for engine in ("", "NUMPY"):
        ws, net = workspace.Workspace(), core.Net("regions")
        for name, array in arrays.items():
            ws.feed(name, array.astype("f"))
        outputs = ["y", "argmaxes"] if kind == "RoIPool" else ["y"]
        getattr(net, kind)(["x", "rois"], outputs, pooled_h=2, pooled_w=4, engine=engine, **arguments)
        net.AddGradientOperators({"y": "dy"})
        with target.using(target.named(checked=True)):
            ws.create_net(net).run()
            results.append([ws.fetch(name) for name in (*outputs, "x_grad")])
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * abs(expected).max())
