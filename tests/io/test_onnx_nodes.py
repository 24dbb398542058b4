"""ONNX's own node tests, unchanged. Each gives the right result or is refused."""

import warnings
from collections import Counter
from functools import cache

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.backend.test.case.node import collect_testcases  # noqa: E402

from minifw.io.onnx import ConversionError, from_onnx  # noqa: E402
from minifw.ops import OperatorError  # noqa: E402
from minifw.proto.files import FormatError  # noqa: E402
from minifw.workspace import Workspace  # noqa: E402

LEAST_PASSED = 1600


@cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def is_random(model):
    """Its expected values come from NumPy's generator, which no runtime is asked to match."""
    kinds = {node.op_type for node in model.graph.node}
    trains = any(len(node.input) == 3 for node in model.graph.node if node.op_type == "Dropout")
    return trains or any(kind.startswith(("Random", "Bernoulli")) for kind in kinds)


def on_definitions(model, fed):
    init_net, net = from_onnx(model)
    (ws := Workspace()).run(init_net)
    for name, x in fed.items():
        ws.feed(name, x)
    ws.run(net)
    return [ws.fetch(name) for name in net.external_output]


def outcome(case, run=on_definitions):
    """ "passed", "random", or why it was refused. A wrong result fails."""
    [(inputs, expected)] = case.data_sets
    names = [x.name for x in case.model.graph.input]
    try:
        from_onnx(case.model)
        results = run(case.model, dict(zip(names, map(as_array, inputs), strict=True)))
    except (ConversionError, FormatError, OperatorError) as problem:
        return f"refused: {problem}"
    for actual, y in zip(results, map(as_array, expected), strict=True):
        assert (actual.shape, actual.dtype) == (y.shape, y.dtype), case.name
        if y.dtype.kind == "O":
            assert [text.decode() for text in actual.flat] == [*y.flat], case.name
        elif is_random(case.model) and not np.allclose(actual, y, case.rtol, case.atol):
            return "random"
        else:
            np.testing.assert_allclose(actual, y, rtol=case.rtol, atol=case.atol, err_msg=case.name)
    return "passed"


def test_node_cases():
    counts = Counter(outcome(case).partition(":")[0] for case in node_cases())
    print(f"onnx {onnx.__version__}: {dict(counts)}")
    assert counts["passed"] >= LEAST_PASSED
