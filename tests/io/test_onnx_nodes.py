"""ONNX's own node tests, for every operator that is imported. Each gives the right result or is refused."""

import warnings
from collections import Counter

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.backend.test.case.node import collect_testcases  # noqa: E402

from minifw.io.onnx import ConversionError, from_onnx  # noqa: E402
from minifw.io.onnx.rules import IMPORTS  # noqa: E402
from minifw.proto.files import FormatError  # noqa: E402
from minifw.workspace import Workspace  # noqa: E402

WITH_SETTINGS = "Clip Dropout Expand Pad Reduce Reshape Resize Slice Split Squeeze Tile Unsqueeze Upsample".split()  # noqa: SIM905
"""Their later inputs are settings. The tests feed those, but in a real model they are constants."""


def outcome(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    [node], [(inputs, expected)] = model.graph.node, case.data_sets
    fed = dict(zip((x.name for x in model.graph.input), inputs, strict=True))
    if node.op_type.startswith(tuple(WITH_SETTINGS)):
        settings = {name: np.asarray(fed.pop(name)) for name in node.input[1:] if name}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in settings.items())
    if model.opset_import[0].version < 9:  # a test has the opset in which its operator last changed
        model = onnx.version_converter.convert_version(model, 9)
    try:
        init_net, net = from_onnx(model)
    except (ConversionError, FormatError):
        return "refused"
    (ws := Workspace()).run(init_net)
    for name, x in fed.items():
        ws.feed(name, onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x)
    ws.run(net)
    for name, y in zip(net.external_output, expected, strict=True):
        y = onnx.numpy_helper.to_array(y) if isinstance(y, onnx.TensorProto) else np.asarray(y)
        actual = ws.fetch(name)
        assert (actual.shape, actual.dtype) == (y.shape, y.dtype), case.name
        if y.dtype.kind == "O":
            assert [text.decode() for text in actual.flat] == [*y.flat], case.name
        else:
            np.testing.assert_allclose(actual, y, rtol=case.rtol, atol=case.atol, err_msg=case.name)
    return "passed"


def test_node_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if len(case.model.graph.node) == 1]
    cases = [case for case in cases if case.model.graph.node[0].op_type in IMPORTS and "_expanded" not in case.name]
    outcomes = [(case.model.graph.node[0].op_type, outcome(case)) for case in cases]
    counts = Counter(result for _, result in outcomes)
    print(f"onnx {onnx.__version__}: {len(IMPORTS)} operators, {dict(counts)}")
    assert {kind for kind, result in outcomes if result == "passed"} == {kind for kind, _ in outcomes}
    assert counts["passed"] >= 490
