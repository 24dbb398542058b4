from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.recordings import FILES
from helpers.zoo import IMAGE, IMAGE_NAMES, crayon_body, random_init_net

from minifw import core
from minifw.io.mobile_exporter import add_tensor, make_op
from minifw.ops.schema import REGISTRY, Operator
from minifw.proto.caffe2_pb2 import CUDA, NetDef
from minifw.proto.files import FormatError
from minifw.workspace import Predictor

RANDOM = np.random.default_rng(0)
W, B, X = (RANDOM.standard_normal(shape, "f4") for shape in [(3, 4), (3,), (2, 4)])
Y = np.maximum(X @ W.T + B, 0)


def nets(*more):
    init_net = NetDef()
    add_tensor(init_net, "w", W)
    add_tensor(init_net, "b", B)
    ops = [make_op("FC", ["x", "w", "b"], ["y"], junk=1), make_op("Relu", ["y"], ["y"]), *more]
    return init_net, NetDef(op=ops, external_input=["w", "b", "unread", "x"], external_output=["y"])


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def test_messages_bytes_and_paths(tmp_path):
    init_net, net = nets()
    (tmp_path / "init.pb").write_bytes(init_net.SerializeToString())
    (tmp_path / "net.pbtxt").write_text(str(net))
    for pair in [
        (core.Net(init_net), net),
        (init_net.SerializeToString(), net.SerializeToString()),
        (tmp_path / "init.pb", str(tmp_path / "net.pbtxt")),
    ]:
        close(Predictor(*pair).run([X]), [Y])


@pytest.mark.parametrize(
    "placeholder",
    [
        make_op("ConstantFill", [], ["x"], shape=[1]),
        make_op("GivenTensorFill", [], ["x"], shape=[1, 1], values=[0.0]),
        make_op("GivenTensorFill", [], ["x"], shape=X.shape, values=X * 0),
    ],
)
def test_a_placeholder_is_an_input(placeholder):
    init_net, net = nets()
    init_net.op.append(placeholder)
    close(Predictor(init_net, net).run([X]), [Y])


def test_a_dict_may_replace_a_weight_for_one_call():
    predictor = Predictor(*nets())
    close(predictor.run({"b": B + 1, core.BlobReference("x"): X}), [np.maximum(X @ W.T + B + 1, 0)])
    close(predictor.run({"x": X}), [Y])


@pytest.mark.parametrize("inputs", [[], [X, X], {}, {"x": X, "z": X}, {"w": W}, "x"])
def test_wrong_inputs_are_refused_by_name(inputs):
    with pytest.raises((ValueError, TypeError), match="'x'"):
        Predictor(*nets()).run(inputs)


def test_choosing_outputs():
    init_net, net = nets(make_op("Dropout", ["y"], ["z", "mask"], is_test=1), make_op("Negative", ["z"], ["minus"]))
    close(Predictor(init_net, net, outputs=["minus", "y", "minus"]).run([X]), [-Y, Y, -Y])
    close(Predictor(init_net, net, outputs=["w"]).run([X]), [W])
    net.ClearField("external_output")
    assert Predictor(init_net, net).outputs == ("minus",)
    with pytest.raises(FormatError, match=r"no output 'minuz'.*'minus'"):
        Predictor(init_net, net, outputs=["minuz"])


@pytest.mark.parametrize("segments", [1, 2])
def test_threads_share_a_predictor(segments):
    python = core.CreatePythonOperator(lambda inputs, outputs: outputs[0].feed(inputs[0].data), ["y"], ["y"])
    predictor = Predictor(*nets(make_op("Scale", ["b"], ["b"], scale=2.0), *[python] * (segments - 1)))
    batches = [RANDOM.standard_normal((1 + i % 3, 4), "f4") for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, [y] in zip(batches, pool.map(lambda x: predictor.run([x]), batches), strict=True):
            close(y, np.maximum(x @ W.T + B, 0))


def passing_on(function=lambda *_: None, **options):
    """A Python operator from y to z, which first calls `function` with its workspace, if it has one."""

    def forward(inputs, outputs, *workspace):
        function(*workspace)
        outputs[0].feed(inputs[0].data)

    return core.CreatePythonOperator(forward, ["y"], ["z"], **options)


@pytest.mark.parametrize("engine", ["", "NUMPY"])
@pytest.mark.parametrize("between", [[], [passing_on()]])
def test_each_result_is_the_callers_own(engine, between):
    """Even if it is an input, a weight, another result, or asked for twice."""
    aliases = [core.CreateOperator("Alias", name, f"same_{name}", engine=engine) for name in "xy"]
    predictor = Predictor(*nets(*between, *aliases), outputs=["y", "y", "same_y", "x", "same_x", "w"])
    x = X.copy()
    for _ in range(2):
        results = predictor.run([x])
        for result, expected in zip(results, [Y, Y, Y, X, X, W], strict=True):
            close(result, expected)
            result[...] = np.nan
    assert x.flags.writeable and np.array_equal(x, X)


def test_an_input_that_one_operator_reads_twice_is_new_in_each_call():
    predictor = Predictor(b"", NetDef(op=[make_op("Concat", ["x", "x"], ["y", "sizes"], axis=0)]))
    for word in (b"first", b"second"):
        assert predictor.run([np.array([word], object)])[0].tolist() == [word, word]


@pytest.mark.parametrize("effect", [False, True])
@pytest.mark.parametrize("source", ["x", "negated"])
def test_an_operator_cannot_write_its_input(effect, source, monkeypatch):
    class Scribble(Operator, abstract=True, inputs="X words", outputs="Y", effect=effect):
        """Its strings keep it from being compiled."""

        def infer(self, x, words):
            return [x]

        def forward(self, ctx, x, words):
            x += 1
            return [x]

    monkeypatch.setitem(REGISTRY, "Scribble", Scribble)
    ops = [make_op("Negative", ["x"], ["negated"]), make_op("Scribble", [source, "words"], ["y"])]
    predictor = Predictor(b"", NetDef(op=ops), inputs=["x", "words"], outputs=["y"])
    x = X.copy()
    with pytest.raises(RuntimeError, match="read-only"):
        predictor.run([x, np.array([b"a"], object)])
    assert np.array_equal(x, X)


def test_an_operator_that_keeps_its_input_never_sees_it_change(monkeypatch):
    kept = []

    class Keep(Operator, abstract=True, inputs="X", outputs="Y", effect=True):
        def forward(self, ctx, x):
            kept.append(x)
            return [x]

    monkeypatch.setitem(REGISTRY, "Keep", Keep)
    ops = [make_op("Keep", ["x"], ["a"]), make_op("Negative", ["a"], ["y"]), make_op("Keep", ["y"], ["b"])]
    x = X.copy()
    [y] = Predictor(b"", NetDef(op=ops), outputs=["y"]).run([x])
    x[...] = y[...] = 7
    np.testing.assert_array_equal(kept, [X, -X])


def test_a_python_operator_may_use_all_the_blobs_of_its_call_and_no_other():
    def use(ws):
        close(ws.fetch("hidden"), -Y)
        close(ws.fetch("w"), W)
        ws.feed("w", 2 * W)

    more = make_op("Negative", ["y"], ["hidden"]), passing_on(use, pass_workspace=True)
    predictor = Predictor(*nets(*more, make_op("FC", ["x", "w", "b"], ["doubled"])), outputs=["doubled"])
    for _ in range(2):
        close(predictor.run([X]), [X @ (2 * W).T + B])


def test_a_shape_that_comes_as_data_is_followed_in_each_call():
    more = make_op("Negative", ["minus"], ["shape"]), make_op("Reshape", ["y", "shape"], ["z", "old"])
    predictor = Predictor(*nets(*more), inputs=["x", "minus"], outputs=["z"])
    for shape in [(3, 2), (6, 1), (3, 2)]:
        [z] = predictor.run([X, -np.int64(shape)])
        assert z.shape == shape
        close(z, Y.reshape(shape))


def test_a_call_that_fails_draws_nothing():
    ops = [make_op("Dropout", ["x"], ["y", "mask"], is_test=0), make_op("Gather", ["y", "i"], ["z"])]
    net = NetDef(op=ops, device_option={"random_seed": 1})
    x, every = np.ones(64, "f4"), np.arange(64)
    steady, disturbed = (Predictor(b"", net, inputs=["x", "i"]) for _ in "12")
    with pytest.raises(RuntimeError, match="to 63; got 64"):
        disturbed.run([x, every + 1])
    np.testing.assert_array_equal(disturbed.run([x, every]), steady.run([x, every]))


def test_a_seeded_random_operator_moves_on():
    net = NetDef(op=[make_op("Dropout", ["x"], ["y", "mask"], is_test=0)], device_option={"random_seed": 1})
    first, again = ([p.run([np.ones(64, "f4")])[0].tolist() for _ in "12"] for p in [Predictor(b"", net) for _ in "12"])
    assert first == again and first[0] != first[1]


def test_unsupported_operators_are_listed_at_once():
    init_net, net = nets(make_op("NoSuchLayer", ["y"], ["z"]), make_op("PSRoIPool", ["z"], ["y"]))
    init_net.op.append(make_op("Int8FCPackWeight", [], ["q"]))
    with pytest.raises(RuntimeError, match="'Int8FCPackWeight', 'NoSuchLayer', 'PSRoIPool'"):
        Predictor(init_net, net)


@pytest.mark.parametrize("which", [0, 1])
def test_a_model_may_not_reach_files(which, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for op in [
        make_op("Save", ["w"], [], db="out"),
        make_op("Checkpoint", ["w"], [], db="out"),
        make_op("Load", [], ["w"], db="in"),
        make_op("CreateDB", [], ["reader"], db="in", db_type="minidb"),
        make_op("Print", ["w"], [], to_file=1),
    ]:
        (pair := nets())[which].op.append(op)
        with pytest.raises(RuntimeError, match=f"'{op.type}', but a model may not read or write files"):
            Predictor(*pair)
    assert not list(tmp_path.iterdir())


def test_swapped_and_truncated_files(tmp_path):
    paths = tmp_path / "init.pb", tmp_path / "predict.pb"
    whole = [net.SerializeToString() for net in nets()]
    for path, data in zip(paths, whole, strict=True):
        path.write_bytes(data)
    with pytest.raises(FormatError, match=r"swapped: .*init\.pb fills .*predict\.pb reads"):
        Predictor(*reversed(paths))
    for size in range(len(whole[0])):
        paths[0].write_bytes(whole[0][:size])
        with pytest.raises(FormatError, match=r"init\.pb"):
            Predictor(*paths)


def test_a_gpu_model_moves_to_the_cpu(use_cupy):
    use_cupy(None)
    init_net, net = nets(make_op("CopyGPUToCPU", ["y"], ["host"]))
    for op in (*init_net.op, *net.op):
        op.device_option.CopyFrom(core.DeviceOption(CUDA, 3))
    with pytest.raises(RuntimeError, match="device='cpu'"):
        Predictor(init_net, net)
    close(Predictor(init_net, net, device="cpu", outputs=["host"]).run([X]), [Y])


def test_a_cpu_model_moves_to_a_gpu(cuda):
    predictor = Predictor(*nets(), device="cuda")
    close(predictor.run([X]), [Y])
    assert predictor.bind([X])[0].blobs["w"].value.form.device.kind == "cuda"


def test_caffe2s_lenet():
    recorded = np.load(FILES / "lenet.npz")
    predictor = Predictor(FILES / "lenet_init_net.pb", FILES / "lenet_predict_net.pb")
    close(predictor.run([recorded["data"]]), [recorded["softmax"]])


def test_style_crayon(shared):
    init_net, body, x, y = crayon_body(shared)
    np.testing.assert_allclose(Predictor(init_net, body).run([x])[0], y, atol=1e-4 * abs(y).max())


@pytest.mark.parametrize(("name", "image"), IMAGE_NAMES.items())
def test_the_zoo_runs(shared, name, image):
    path = shared / "caffe2/zoo" / name / "predict_net.pbtxt"
    predictor = Predictor(random_init_net(path, image), path)
    [scores] = predictor.run([RANDOM.standard_normal(IMAGE, "f4")])
    assert (predictor.inputs, scores.shape) == ((image,), (1, 8))
    close(scores.sum(), 1)
