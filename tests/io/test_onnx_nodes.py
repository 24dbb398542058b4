"""ONNX's own node tests, unchanged. Each gives the right result or is refused."""

import re
import warnings
from collections import Counter
from functools import cache

import numpy as np
import pytest
from helpers.sampling import sample

onnx = pytest.importorskip("onnx")

from onnx.backend.test.case.node import collect_testcases  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402

import minifw  # noqa: E402
from minifw.io.onnx import ConversionError, from_onnx  # noqa: E402
from minifw.ops import OperatorError  # noqa: E402
from minifw.proto.files import FormatError  # noqa: E402
from minifw.workspace import Workspace  # noqa: E402

LEAST_PASSED = 1820
ROUNDED_EARLY = {"test_attention_4d_causal_fp16_expanded"}
"""Its expected values come from a softmax that rounds each step to float16, and it allows less than one such rounding.
It does not count as passed, and must be at least as near the result in float64 as they are."""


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


def in_float64(model, fed):
    """The first output by ONNX's reference evaluator, with every float16 of the graph widened."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for attribute in (attribute for node in model.graph.node if node.op_type == "Cast" for attribute in node.attribute):
        if (attribute.name, attribute.i) == ("to", onnx.TensorProto.FLOAT16):
            attribute.i = onnx.TensorProto.DOUBLE
    return ReferenceEvaluator(model).run(None, {name: x.astype("f8") for name, x in fed.items()})[0]


def outcome(case, run=on_definitions):
    """In a word or two, or why it was refused. A wrong result fails."""
    [(inputs, expected)] = case.data_sets
    try:
        from_onnx(case.model)
        fed = {x.name: as_array(given) for x, given in zip(case.model.graph.input, inputs, strict=True)}
        results = run(case.model, fed)
    except (ConversionError, FormatError, OperatorError) as problem:
        return f"refused: {problem}"
    for actual, y in zip(results, map(as_array, expected), strict=True):
        assert (actual.shape, actual.dtype) == (y.shape, y.dtype), case.name
        if y.dtype.kind == "O":
            assert [text.decode() for text in actual.flat] == [*y.flat], case.name
        elif is_random(case.model) and not np.allclose(actual, y, case.rtol, case.atol):
            return "random"
        elif case.name in ROUNDED_EARLY and not np.allclose(actual, y, case.rtol, case.atol):
            exact = in_float64(case.model, fed)
            assert abs(actual - exact).max() <= abs(y - exact).max()
            return "nearer the exact result"
        else:
            np.testing.assert_allclose(actual, y, rtol=case.rtol, atol=case.atol, err_msg=case.name)
    return "passed"


def test_node_cases():
    counts = Counter(outcome(case).partition(":")[0] for case in node_cases())
    print(f"onnx {onnx.__version__}: {dict(counts)}")
    assert counts["passed"] >= LEAST_PASSED


@pytest.mark.falls_back(".*")
def test_node_cases_on_kernels():
    cases = sample(node_cases(), 8)
    counts = Counter(outcome(case, lambda model, fed: minifw.load(model).run(fed)).partition(":")[0] for case in cases)
    print(dict(counts))
    assert counts["passed"] >= 0.7 * len(cases)


@pytest.mark.falls_back(".*")
@pytest.mark.parametrize("share", range(4))
def test_node_cases_on_a_gpu(share, cuda, emulated):
    """The GPU refuses only what the CPU refuses, and strings."""

    def on_gpu(model, fed):
        return minifw.load(model, device="cuda").run(fed)

    counts = Counter()
    for case in sample(node_cases()[share::4], 24 if emulated else 1):
        counts[found := outcome(case, on_gpu)] += 1
        if found.startswith("refused") and not re.search("strings.* cannot be on a GPU", found):
            assert outcome(case).startswith("refused"), f"{case.name} is {found}"
    assert counts["passed"] > 0.7 * counts.total()
