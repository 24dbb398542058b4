"""`minifw.load` and `InferenceSession`, and what they keep in the cache."""

import os
import subprocess
import sys

import numpy as np
import pytest

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])

from test_onnx_export import random, run_onnx  # noqa: E402
from test_onnx_import import model_of  # noqa: E402

import minifw  # noqa: E402
from minifw import tuning  # noqa: E402
from minifw.codegen import compiler  # noqa: E402
from minifw.io.onnx import from_onnx  # noqa: E402
from minifw.ops import OperatorError  # noqa: E402
from minifw.proto.files import FormatError  # noqa: E402
from minifw.runtime import bound  # noqa: E402
from minifw.runtime.bound_net import BoundNet  # noqa: E402
from minifw.system.threads import thread_count  # noqa: E402

LAYER = """
    s{0} = Shape<end=2>(x{0})  t{0} = Concat<axis=0>(s{0}, heads)  p{0} = MatMul(x{0}, w{0})  r{0} = Reshape(p{0}, t{0})
    q{0} = Transpose<perm=[0,2,1,3]>(r{0})  k{0} = Transpose<perm=[0,2,3,1]>(r{0})  a{0} = MatMul(q{0}, k{0})
    b{0} = Softmax(a{0})  c{0} = MatMul(b{0}, q{0})  d{0} = Transpose<perm=[0,2,1,3]>(c{0})  u{0} = Shape(x{0})
    e{0} = Reshape(d{0}, u{0})  f{0} = Gather<axis=2>(e{0}, order{0})  x{1} = Add(f{0}, x{0})
"""
WIDTH = 32


def transformer(layers=3, **changes):
    body = "x0 = Tanh(x)" + "".join(LAYER.format(i, i + 1) for i in range(layers)) + f"y = Neg(x{layers})"
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.standard_normal((WIDTH, WIDTH), "f") / WIDTH for i in range(layers)}
    weights |= {f"order{i}": rng.permutation(WIDTH) for i in range(layers)}
    return model_of(body, f"batch,length,{WIDTH}", opset=17, heads=[2, -1], **weights | changes)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIFW_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def plans_made(monkeypatch):
    made = []
    make_plan = bound.make_plan
    monkeypatch.setattr(bound, "make_plan", lambda graph, *rest: made.append(graph) or make_plan(graph, *rest))
    monkeypatch.setattr(tuning, "LEAST_BLOCK_BYTES", 0)
    return made


def assert_right(predictor, model, x):
    np.testing.assert_allclose(predictor.run(x), run_onnx(model, {"x": x}), rtol=1e-4, atol=1e-5)


def test_every_form_of_a_model(tmp_path):
    model = transformer(1)
    nets = from_onnx(model)
    for folder in ("onnx", "pair"):
        (tmp_path / folder).mkdir()
    onnx.save(model, path := tmp_path / "onnx" / "m.onnx")
    pair = [tmp_path / "pair" / f"{name}_net.pb" for name in ("init", "predict")]
    for file, net in zip(pair, nets, strict=True):
        file.write_bytes(net.SerializeToString())
    for form in [[path], [str(path)], [path.parent], [model], [path.read_bytes()], nets, pair, [pair[0].parent]]:
        predictor = minifw.load(*form)
        assert_right(predictor, model, random(2, 3, WIDTH))
        assert predictor.input_info == [("x", ("batch", "length", WIDTH), np.float32)]
        assert [(y.name, len(y.shape), y.dtype) for y in predictor.output_info] == [("y", 3, np.float32)]
    with pytest.raises(FormatError, match="without weights"):
        minifw.load(pair[1])
    with pytest.raises(ValueError, match="input_shapes is for ONNX"):
        minifw.load(*pair, input_shapes={"x": (1, 2, WIDTH)})


def test_a_session_is_used_like_onnxruntimes():
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[n,3] x, int64[n,?] ids, string[2] words) => (float[n,3] y, int64[n,?] z, string[2] same) {
            y = Relu(x)  z = Neg(ids)  same = Identity(words) }"""
    content = onnx.parser.parse_model(text).SerializeToString()
    ours, theirs = (
        module.InferenceSession(content, providers=["CPUExecutionProvider"]) for module in (minifw, onnxruntime)
    )
    for ports in ("get_inputs", "get_outputs"):
        described = [[(x.name, x.shape, x.type) for x in getattr(session, ports)()] for session in (ours, theirs)]
        assert described[0] == described[1]
    feed = {"x": random(2, 3), "ids": [[1], [2]], "words": np.array(["ä", "b"], object)}
    for names in (None, [], ["z"], ["same", "y"]):
        for actual, expected in zip(ours.run(names, feed), theirs.run(names, feed), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    with pytest.raises(ValueError, match="no output 'Y'; its outputs are 'y', 'z', 'same'"):
        ours.run(["Y"], feed)
    with pytest.raises(ValueError, match="inputs are 'x', 'ids', 'words'; got 'x'"):
        ours.run(None, {"x": feed["x"]})


def test_repeated_layers_are_planned_once(cache, plans_made):
    predictor = minifw.load(model := transformer(5))
    assert_right(predictor, model, random(1, 9, WIDTH))
    assert sum(len(graph.nodes) for graph in plans_made) < 20


def test_an_error_in_a_shared_plan_names_its_own_layer(cache, plans_made):
    predictor = minifw.load(transformer(order2=np.arange(WIDTH) + 1))
    with pytest.raises(OperatorError, match=r"Gather\(e2, order2\) -> f2: indices must be from -32 to 31; got 32"):
        predictor.run(random(1, 4, WIDTH))


def test_new_lengths_seldom_compile_and_plans_are_bounded(cache, plans_made, monkeypatch):
    monkeypatch.setattr(tuning, "MAX_SHARED_PLANS", 8)
    predictor = minifw.load(model := transformer())
    compiling = 0
    for length in range(20, 80):
        before = len(compiler.addresses)
        assert_right(predictor, model, random(1, length, WIDTH))
        compiling += len(compiler.addresses) > before
    assert compiling <= 12
    assert all(len(part._bindings) == 8 for part, _ in predictor._usual.net.steps)


SCRIPT = """
import sys, numpy as np, minifw
np.save(sys.argv[2], minifw.load(sys.argv[1]).run(np.load(sys.argv[2]))[0])
print(*(name in sys.modules for name in ("onnx", "minifw.runtime.compiling")))
"""


def in_a_new_process(path, x):
    """The result, and whether the model was translated and planned."""
    np.save(file := path.with_name("array.npy"), x)
    done = subprocess.run([sys.executable, "-c", SCRIPT, path, file], capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr
    return np.load(file), done.stdout.split()


@pytest.mark.parametrize("external", [False, True])
def test_a_second_process_neither_translates_nor_plans(tmp_path, cache, external):
    def save(model):
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=external, location="weights")

    path = tmp_path / "m.onnx"
    x = random(2, 5, WIDTH)
    weight = np.linspace(-0.1, 0.1, WIDTH * WIDTH, dtype="f").reshape(WIDTH, WIDTH)
    save(transformer(w1=weight))
    first, work = in_a_new_process(path, x)
    assert work == ["True", "True"]
    second, work = in_a_new_process(path, x)
    assert work == ["False", "False"]
    np.testing.assert_array_equal(first, second)
    assert not any(weight[3, :4].tobytes() in file.read_bytes() for file in cache.glob("*/*"))

    expected = run_onnx(changed := transformer(w1=-weight), {"x": x})
    save(changed)
    third, work = in_a_new_process(path, x)
    assert work == ["True", "False"]
    np.testing.assert_allclose([third], expected, atol=1e-5)


def test_a_damaged_cache_only_costs_time(tmp_path, cache):
    onnx.save(transformer(), path := tmp_path / "m.onnx")
    x = random(1, 5, WIDTH)
    first, _ = in_a_new_process(path, x)
    for prefix, work in [("product", ["False", "True"]), ("plan", ["False", "True"]), ("model", ["True", "False"])]:
        for file in cache.glob(f"*/{prefix}*"):
            file.write_bytes(file.read_bytes()[:-5])
        again, done = in_a_new_process(path, x)
        assert done == work
        np.testing.assert_array_equal(again, first)


def test_a_loaded_model_outlives_its_file(tmp_path, cache):
    onnx.save(model := transformer(), path := tmp_path / "m.onnx")
    predictors = [minifw.load(path), minifw.load(path)]
    path.write_bytes(b"")
    for predictor in predictors:
        assert_right(predictor, model, random(1, 3, WIDTH))


def test_stored_plans_of_steps_on_weights_alone_are_not_confused(tmp_path, cache):
    """Two processes number their expressions alike, and these two steps have equally many."""
    x = np.zeros(2, "f")
    weights = {"s": np.ones((3, 1, 2), "f"), "w": np.ones((1, 2, 2), "f"), "r": np.ones((1, 2, 2), "f")}
    loaded = []
    for name in ("Sigmoid", "Elu"):
        body = f'h = RNN<hidden_size=2, activations=["{name}"], activation_alpha=[1.0]>(s, w, r)  y = Add(h, x)'
        onnx.save(model := model_of(body, "2", **weights), path := tmp_path / f"{name}.onnx")
        in_a_new_process(path, x)
        loaded.append(predictor := minifw.load(path))
        assert_right(predictor, model, x)


def test_a_session_has_its_own_threads(set_threads, monkeypatch):
    text = '<ir_version: 9, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    options, seen, run = onnxruntime.SessionOptions(), [], BoundNet.run
    options.intra_op_num_threads = 5
    set_threads(2)
    session = minifw.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options)
    monkeypatch.setattr(BoundNet, "run", lambda *arguments: seen.append(thread_count()) or run(*arguments))
    np.testing.assert_array_equal(session.run(None, {"x": np.float32([-1, 2])}), [[0, 2]])
    assert (seen, thread_count()) == ([5], 2)


def test_a_weight_file_whose_name_is_broken_is_refused(tmp_path, cache):
    onnx.save(transformer(1), path := tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    path.write_bytes(path.read_bytes().replace(b"weights", b"\xffeights"))
    with pytest.raises(FormatError, match="with its weight files"):
        minifw.load(path)
