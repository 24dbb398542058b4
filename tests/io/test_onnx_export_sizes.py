"""An exported model is right at every size: nothing is taken for fixed that only happens to be so at some."""

import numpy as np
import pytest
from helpers.export_cases import CASES

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

from minifw.io.building.symbols import Symbol  # noqa: E402
from minifw.io.free_sizes import FreeSize, Outcome, free_size, infer_outcomes  # noqa: E402
from minifw.io.mobile_exporter import add_tensor, make_op  # noqa: E402
from minifw.io.onnx import ConversionError, from_onnx, to_onnx  # noqa: E402
from minifw.io.onnx.rules import EXPORTS  # noqa: E402
from minifw.ops.errors import OperatorError  # noqa: E402
from minifw.ops.schema import REGISTRY, Operator, instantiate  # noqa: E402
from minifw.proto.caffe2_pb2 import NetDef  # noqa: E402
from minifw.refusals import Refusal  # noqa: E402
from minifw.tensor_types import BOOL, FLOAT32, TensorType  # noqa: E402


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


def exported(ops, shapes, types=None, **weights):
    init_net = NetDef()
    for name, x in weights.items():
        add_tensor(init_net, name, np.asarray(x))
    return to_onnx(init_net, NetDef(op=ops, external_output=ops[-1].output[:1]), shapes, types)


def run(model, **inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


def output_dims(model):
    dims = model.graph.output[0].type.tensor_type.shape.dim
    return [n.dim_value if n.HasField("dim_value") else n.dim_param or None for n in dims]


def test_a_slice_of_a_free_axis_may_be_shorter_than_its_bounds():
    ops = [
        make_op("Slice", ["x"], ["head"], starts=[0, 0], ends=[-1, 128]),
        make_op("ConstantFill", ["head"], ["ones"], value=1.0),
        make_op("Add", ["head", "ones"], ["y"]),
    ]
    model = exported(ops, {"x": (2, "length")})
    assert output_dims(model) == [2, None]
    for length in (5, 128, 300):
        np.testing.assert_array_equal(run(model, x=random(2, length)), random(2, length)[:, :128] + 1)


def test_a_model_that_takes_only_some_sizes():
    ops = [make_op("Reshape", ["x"], ["rows", "old"], shape=[-1, 7]), make_op("FC", ["rows", "w", "b"], ["y"])]
    model = exported(ops, {"x": ("n",)}, w=random(3, 7), b=random(3))
    np.testing.assert_allclose(run(model, x=random(35)), random(5, 7) @ random(3, 7).T + random(3), atol=1e-5)


def test_what_no_size_allows_is_refused():
    with pytest.raises(OperatorError, match=r"(?s)FC\(x, w, b\).*float32 \(n, 5\)"):
        exported([make_op("FC", ["x", "w", "b"], ["y"])], {"x": ("n", 5)}, w=random(3, 7), b=random(3))


@pytest.mark.parametrize(
    ("op", "dims"),
    [
        (make_op("Conv", ["x", "w"], ["y"], kernel=3, pad=1), ["n", 4, "h", "x_axis_3"]),
        (make_op("Conv", ["x", "w"], ["y"], kernel=3, stride=2), ["n", 4, None, None]),
        (make_op("Slice", ["x"], ["y"], starts=[0, 1], ends=[-1, 2]), ["n", 1, "h", "x_axis_3"]),
        (make_op("Flatten", ["x"], ["y"]), ["n", None]),
        (make_op("Mul", ["x", "x"], ["y"]), ["n", 2, "h", "x_axis_3"]),
    ],
)
def test_free_sizes_keep_their_names(op, dims):
    assert output_dims(exported([op], {"x": ("n", 2, "h", None)}, w=random(4, 2, 3, 3))) == dims


def test_sizes_are_followed_through_arithmetic_on_shapes():
    ops = [
        make_op("Shape", ["x"], ["shape"]),
        make_op("Mul", ["shape", "more"], ["scaled"]),
        make_op("Div", ["scaled", "fewer"], ["asked"]),
        make_op("Reshape", ["x", "asked"], ["y", "old"]),
    ]
    model = exported(ops, {"x": ("n", 6, 4)}, more=[1, 2, 1], fewer=[1, 1, 2])
    assert output_dims(model) == ["n", 12, 2]
    np.testing.assert_array_equal(run(model, x=random(3, 6, 4)), random(3, 12, 2))


def test_a_setting_may_be_fed():
    ops = [make_op("Reshape", ["x", "asked"], ["grid", "old"]), make_op("Softmax", ["grid"], ["y"])]
    model = exported(ops, {"x": (12,), "asked": (2,)}, {"asked": np.int64})
    for asked in ([3, 4], [-1, 2]):
        powers = np.exp(random(12).reshape(asked))
        y = run(model, x=random(12), asked=np.array(asked))
        np.testing.assert_allclose(y, powers / powers.sum(axis=1, keepdims=True), rtol=1e-5)


def test_fed_bounds_count_from_the_end_as_in_the_operator():
    ops = [make_op("Slice", ["x", "start", "end"], ["y"])]
    model = exported(ops, {"x": ("n",), "start": (1,), "end": (1,)}, {"start": np.int32, "end": np.int32})
    for start, end, kept in [(1, -1, [1, 2, 3]), (-3, -2, [2]), (0, 2, [0, 1])]:
        assert run(model, x=np.arange(4, dtype="f4"), start=np.int32([start]), end=np.int32([end])).tolist() == kept


def test_a_layer_fixes_a_size_that_onnx_cannot_infer():
    ops = [
        make_op("Reshape", ["x", "asked"], ["images", "old"]),
        make_op("Conv", ["images", "w"], ["y"], kernel=1),
    ]
    model = exported(ops, {"x": (12,), "asked": (3,)}, {"asked": np.int64}, w=random(5, 2, 1))
    y = run(model, x=random(12), asked=np.array([2, 2, 3]))
    np.testing.assert_allclose(y, random(5, 2) @ random(2, 2, 3), atol=1e-5)


def test_a_size_that_an_imported_model_fixes_is_not_freed_by_exporting_it():
    nets = from_onnx(exported([make_op("Reshape", ["x"], ["y", "old"], shape=[3, 4])], {"x": (2, 6)}))
    with pytest.raises(ConversionError, match=r"axis 1 cannot be free.*only the size 6"):
        to_onnx(*nets, {"x": (2, None)})


def test_an_output_of_unknown_rank():
    ops = [make_op("Reshape", ["x", "asked"], ["grid", "old"]), make_op("Scale", ["grid"], ["y"], scale=2.0)]
    model = exported(ops, {"x": (12,), "asked": (None,)}, {"x": np.float16, "asked": np.int64})
    y = run(model, x=np.ones(12, np.float16), asked=np.array([2, 3, 2]))
    np.testing.assert_array_equal(y, np.full((2, 3, 2), 2, np.float16), strict=True)


@pytest.fixture
def new_operator(monkeypatch):
    def register(kind, rule, **traits):
        class _New(Operator, **traits):
            pass

        monkeypatch.setitem(REGISTRY, kind, _New)
        monkeypatch.setitem(EXPORTS, kind, rule)

    return register


def test_an_operator_that_is_sized_by_data(new_operator):
    def positives(g, op, x):
        wide = g.widened(x)
        return g.node("Compress", wide, g.node("Greater", wide, np.float32(0)))

    new_operator("Positives", positives, inputs="X", outputs="Y", sized_by_data=True)
    ops = [make_op("Positives", ["x"], ["kept"]), make_op("Tile", ["kept"], ["y"], tiles=2)]
    model = exported(ops, {"x": (4,)}, {"x": np.float16})
    np.testing.assert_array_equal(run(model, x=np.float16([1, -1, 2, 0])), np.float16([1, 2, 1, 2]), strict=True)


def test_sub_nets_read_their_inputs_outer_blobs_and_weights(new_operator):
    body = NetDef(
        op=[make_op("Mul", ["state", "step"], ["state"]), make_op("Add", ["state", "bias"], ["state"])],
        external_output=["going", "state"],
    )

    def thrice(g, op, x, step, bias):
        inputs = {"i": Symbol("", (), np.dtype("i8")), "going": Symbol("", (), BOOL), "state": x}
        graph = g.graph(body, inputs, {"step": step, "bias": bias})
        return g.node("Loop", np.array(3), np.array(True), x, body=graph)

    new_operator("Thrice", thrice, inputs="X step bias", outputs="Y", sized_by_data=True)
    ops = [make_op("Abs", ["x"], ["step"]), make_op("Thrice", ["x", "step", "bias"], ["y"])]
    init_net = NetDef()
    add_tensor(init_net, "bias", random(2))
    model = to_onnx(init_net, NetDef(op=ops, external_output=["y", "step"]), {"x": ("n", 2)})
    x = expected = random(5, 2)
    for _ in range(3):
        expected = expected * abs(x) + random(2)
    np.testing.assert_allclose(run(model, x=x), expected, rtol=1e-5)


def typed(case, size_of):
    for x in case.inputs:
        if isinstance(x, str):
            yield TensorType(tuple(int(n) if n.isdigit() else size_of(n) for n in x.split()), FLOAT32)
        else:
            yield TensorType(x.shape, x.dtype, tuple(x.ravel().tolist()))


def test_what_is_inferred_at_free_sizes_holds_at_each_size_that_is_accepted():
    compared = 0
    for case in CASES:
        inputs = [f"x{i}" for i in range(len(case.inputs))]
        try:
            op = instantiate(make_op(case.kind, inputs, [f"y{i}" for i in range(case.outputs)], **case.arguments))
            outcomes = infer_outcomes(op, [Outcome(x.dtype, x.shape, x.value) for x in typed(case, free_size)]).outputs
        except OperatorError:  # the case is for other types than float32
            continue
        for n, h, w in [(0, 1, 1), (1, 1, 1), (1, 2, 0), (2, 8, 7), (3, 3, 3), (5, 400, 129)]:
            sizes = {"n": n, "h": h, "w": w}
            try:
                real = op.infer(*typed(case, lambda name, sizes=sizes: sizes.get(name, 4)))
            except Refusal:
                continue
            for outcome, y in zip(outcomes or (), real, strict=False):
                assert outcome.dtype == y.dtype, case
                for claimed, size in zip(outcome.shape or y.shape, y.shape, strict=True):
                    assert size == (sizes.get(claimed.name, size) if isinstance(claimed, FreeSize) else claimed), case
                compared += 1
    assert compared > 2000
