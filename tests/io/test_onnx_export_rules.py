"""No export rule ignores an argument, an input, an output or an element type of its operator.

An exported case runs in onnxruntime, or in ONNX's reference evaluator where onnxruntime has no kernel for its types.
"""

from dataclasses import replace
from functools import partial
from typing import Literal, get_args, get_origin

import numpy as np
import pytest
from helpers import quantized_export_cases, vision_export_cases  # noqa: F401, they add to the cases
from helpers.export_cases import CASES, NO_EFFECT, TRANSFERS
from helpers.math_export_cases import OVERFLOWING

onnxruntime = pytest.importorskip("onnxruntime")
reference = pytest.importorskip("onnx.reference")

from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel  # noqa: E402

from minifw.backends.stage_info import DEFINITION  # noqa: E402
from minifw.io.mobile_exporter import add_tensor, make_op  # noqa: E402
from minifw.io.onnx import ConversionError, to_onnx  # noqa: E402
from minifw.io.onnx.rules import EXPORTS  # noqa: E402
from minifw.ops.errors import OperatorError  # noqa: E402
from minifw.ops.schema import REGISTRY, instantiate  # noqa: E402
from minifw.proto.caffe2_pb2 import NetDef, TensorProto  # noqa: E402
from minifw.proto.declarations import declare_inputs  # noqa: E402
from minifw.workspace import Workspace  # noqa: E402

DTYPES = [*map(np.dtype, ["f4", "f2", "f8", "i1", "u1", "i2", "u2", "i4", "i8", "?", "O"])]
SIZES = {"n": 2, "h": 8, "w": 7}
OTHER_SIZES = {"n": 3, "h": 11, "w": 12}
TOLERANCES = {2: 2e-3, 4: 1e-5, 8: 2e-7}
"""By the bytes of a float, as a share of the largest output. ONNX's attributes are float32 even for float64."""


def dims_of(shape):
    return tuple(int(n) if n.isdigit() else n for n in shape.split())


def filled(shape, dtype, magnitude, random):
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.asarray(magnitude * random.standard_normal(shape), dtype)
    numbers = random.choice([-100, -7, -2, 1, 3, 5, 90], shape)
    if dtype.kind == "O":
        return np.asarray(np.char.encode(numbers.astype(str)), object)
    return np.asarray(numbers > 0 if dtype.kind == "b" else numbers).astype(dtype)


def inputs_of(case, dtype, sizes=SIZES):
    random = np.random.default_rng(0)
    inputs = {}
    for i, x in enumerate(case.inputs):
        if isinstance(x, str):
            x = filled([sizes.get(n, n) for n in dims_of(x)], dtype, case.magnitude, random)
        inputs[f"x{i}"] = x
    return inputs


def operator_of(case):
    outputs = [f"y{i}" for i in range(case.outputs)]
    if case.kind == "SpatialBN" and case.outputs > 1:
        outputs[1:3] = "x3", "x4"
    return make_op(case.kind, [f"x{i}" for i in range(len(case.inputs))], outputs, **case.arguments)


def by_definition(case, inputs):
    """minifw's results, or None if the operator refuses these inputs."""
    op = operator_of(replace(case, kind="Copy") if case.kind in TRANSFERS.split() else case)
    op.engine = DEFINITION
    ws = Workspace()
    for name, x in inputs.items():
        ws.feed(name, x)
    try:
        ws.run(NetDef(op=[op], external_output=op.output))
    except OperatorError:
        return None
    return [ws.fetch(name) for name in op.output]


def accepted(case):
    """Each element type that the operator takes, with the inputs and the results."""
    has_shapes = any(isinstance(x, str) for x in case.inputs)
    dtypes = [dtype for dtype in DTYPES if dtype.kind == "f" or case.kind not in OVERFLOWING]
    if case.kind in ("RNN", "GRU", "LSTM"):  # onnxruntime has no float64, and ONNX's evaluator ignores their settings
        dtypes.remove(np.dtype("f8"))
    for dtype in dtypes if has_shapes else dtypes[:1]:
        inputs = inputs_of(case, dtype)
        if results := by_definition(case, inputs):
            yield dtype, inputs, results


def exported(case, inputs, way):
    """The inputs are fed at "fixed" or "free" sizes, or are all "weights". Settings are always weights."""
    op = operator_of(case)
    operator = instantiate(op)
    init_net, shapes = NetDef(), {}
    for (name, x), given, port in zip(inputs.items(), case.inputs, operator.input_ports, strict=True):
        if way == "weights" or port in operator.traits.shape_inputs.split():
            add_tensor(init_net, name, x)
        else:
            shapes[name] = dims_of(given) if way == "free" and isinstance(given, str) else x.shape
    net = NetDef(op=[op], external_output=op.output)
    declare_inputs(net, dict.fromkeys(shapes))
    return to_onnx(init_net, net, shapes, {name: inputs[name].dtype for name in shapes})


def in_onnxruntime(model, fed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # its fusions of QDQ nodes are not exact
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, fed)


def by_reference(model, fed):
    with np.errstate(all="ignore"):
        return [*map(np.asarray, reference.ReferenceEvaluator(model).run(None, fed))]


def run_onnx(model, inputs, dtype):
    fed = {x.name: inputs[x.name] for x in model.graph.input}
    fed = {name: x.astype(str).astype(object) if x.dtype == object else x for name, x in fed.items()}
    if dtype.kind == "O" and "Gather" in (node.op_type for node in model.graph.node):
        results = by_reference(model, fed)  # onnxruntime's Gather loses strings
    else:
        try:
            results = in_onnxruntime(model, fed)
        except NoKernel:
            assert dtype != np.float32 or inputs["x0"].dtype != np.float32
            results = by_reference(model, fed)
    return [np.asarray(np.char.encode(y.astype(str)), object) if y.dtype.kind in "OU" else y for y in results]


def agree(case, y, wanted):
    if (y.shape, y.dtype) != (wanted.shape, wanted.dtype):
        return False
    if y.dtype.kind != "f":
        return np.array_equal(y, wanted)
    tolerance = TOLERANCES[y.itemsize]
    largest = float(abs(wanted[np.isfinite(wanted)]).max(initial=0))
    return np.allclose(y, wanted, rtol=0, atol=tolerance * largest, equal_nan=True)


def assert_agree(case, results, expected, what):
    for i, (y, wanted) in enumerate(zip(results, expected, strict=True)):
        assert agree(case, y, wanted), f"{what}: output {i} is {y!r}, not {wanted!r}"


def refusal_of(case, dtype, way):
    if dtype.kind == "O" and case.kind in ("LT", "LE", "GT", "GE"):
        return "string"
    if dtype.kind != "O" and case.arguments.get("to") == TensorProto.STRING:
        return "strings"
    return case.refused or (case.refused_when_free if way == "free" else "")


def check(case, dtype, inputs, expected, way):
    if refusal := refusal_of(case, dtype, way):
        with pytest.raises(ConversionError, match=f"{case.kind} at 'y0': .*{refusal}"):
            exported(case, inputs, way)
        return
    model = exported(case, inputs, way)
    assert_agree(case, run_onnx(model, inputs, dtype), expected, f"{dtype}, {way}")
    if way == "free":
        others = inputs_of(case, dtype, OTHER_SIZES)
        assert_agree(case, run_onnx(model, others, dtype), by_definition(case, others), f"{dtype}, at other sizes")


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.kind}-")
def test_a_case_is_exported_rightly_or_refused(case):
    first, *others = accepted(case)
    for way in ("fixed", "free", "weights"):
        check(case, *first, way)
    for other in others:
        check(case, *other, "fixed")


def cases_of(kind):
    return [case for case in CASES if case.kind == kind]


def without_effect(kind):
    return {name: x for kinds, values in NO_EFFECT.items() if kind in kinds.split() for name, x in values.items()}


def results_with(case, **changes):
    """The results of a case, and those with some arguments changed or, for None, left out."""
    _, inputs, results = next(accepted(case))
    return results, by_definition(replace(case, arguments=case.arguments | changes), inputs)


def depends_on(case, name):
    results, without = results_with(case, **{name: None})
    return without is None or not all(map(partial(agree, case), without, results))


@pytest.mark.parametrize("kind", EXPORTS)
def test_the_cases_vary_everything_that_an_operator_declares(kind):
    """If this fails for a new operator or argument, add a case to export_cases.py whose result depends on it."""
    schema, cases = REGISTRY[kind].schema, cases_of(kind)
    operators = [instantiate(operator_of(case)) for case in cases]
    assert operators
    assert {port for op in operators for port in op.input_ports} == {*schema.inputs.single, *schema.inputs.repeated}
    assert {port for op in operators for port in op.output_ports} == {*schema.outputs.single, *schema.outputs.repeated}
    for name in schema.arguments.keys() - without_effect(kind).keys():
        assert any(name in case.arguments and depends_on(case, name) for case in cases), f"no case depends on {name}"
        if get_origin(annotation := schema.arguments[name]) is Literal:
            for value in {*get_args(annotation)} - {getattr(op, name) for op in operators}:
                assert all(results_with(case, **{name: value})[1] is None for case in cases), f"no {name}={value}"


@pytest.mark.parametrize("kind", [kind for kind in EXPORTS if without_effect(kind)])
def test_arguments_that_are_listed_as_without_effect_have_none(kind):
    for name, value in without_effect(kind).items():
        assert name in REGISTRY[kind].schema.arguments
        for case in cases_of(kind):
            if not case.refused:
                results, changed = results_with(case, **{name: value})
                assert_agree(case, changed or results, results, name)


@pytest.mark.parametrize(
    "cut",
    [make_op("Split", ["joined", "sizes"], ["y", "z"], axis=0), make_op("Slice", ["joined", "middle", "end"], ["z"])],
)
def test_settings_may_come_from_free_sizes(cut):
    ops = [
        make_op("Concat", ["a", "b"], ["joined", "sizes"], axis=0),
        make_op("Shape", ["a"], ["middle"]),
        make_op("GivenTensorIntFill", [], ["end"], shape=[1], values=[-1]),
        cut,
    ]
    model = to_onnx(NetDef(), NetDef(op=ops, external_output=["z"]), {"a": ["m"], "b": ["n"]})
    [z] = in_onnxruntime(model, {"a": np.float32([1, 2, 3]), "b": np.float32([4, 5])})
    assert z.tolist() == [4, 5]
