"""A loop in a model's file cannot hang a load, and Ctrl-C stops its run."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import endless_loops
from helpers.endless_loops import CAFFE2, NEGATE, ONNX, YES, fill, make, net_of, onnx_model

import minifw
from minifw import core, workspace
from minifw.cli import main
from minifw.io.predictor_exporter import PredictorExportMeta, prepare_prediction_net, save_to_db
from minifw.ops import OperatorError
from minifw.proto.caffe2_pb2 import NetDef, PlanDef
from minifw.proto.files import FormatError
from minifw.system import time_limit

W = fill("w", (1, 1, 1))
PRODUCT = net_of(make("Mul", ["x", "w"], "y"), inputs=["x", "w"], outputs=["y"])
X = np.full((1, 1, 1), 3, "f")
PATIENCE = 20
"""Seconds of processor time, after which a test counts as hanging."""


@pytest.fixture(autouse=True)
def no_hanging():
    before = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("it hangs"))
    signal.setitimer(signal.ITIMER_PROF, PATIENCE)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(time_limit, "MAX_LOOP_SECONDS", 0.02)


def command(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


def folder_of(tmp_path, init_net, predict_net):
    (folder := tmp_path / "model").mkdir()
    (folder / "init_net.pb").write_bytes(init_net.SerializeToString())
    (folder / "predict_net.pb").write_bytes(predict_net.SerializeToString())
    return folder


def database_of(tmp_path, setup):
    workspace.FeedBlob("x", X)
    meta = PredictorExportMeta(PRODUCT, [], ["x"], ["y"], extra_init_net=net_of(W, *setup))
    save_to_db("minidb", path := tmp_path / "model.minidb", meta)
    return path


@pytest.mark.parametrize("name", CAFFE2)
def test_a_loop_in_an_init_net_is_refused_in_time(name, short_limit, tmp_path, ws):
    folder = folder_of(tmp_path, init_net := net_of(W, *CAFFE2[name]()), PRODUCT)
    database = database_of(tmp_path, CAFFE2[name]())
    rule = r"is loaded, loops must end within 0.02 s; this one goes on after \d+ rounds"
    for load, *arguments in [
        (workspace.Predictor, init_net, PRODUCT),
        (minifw.load, folder),
        (minifw.InferenceSession, database),
        (prepare_prediction_net, database, "minidb"),
    ]:
        with pytest.raises(OperatorError, match=rule):
            load(*arguments)
    assert command("inspect", folder, "--shape", "1,1,1").exit_code == 0
    assert "loops must end within" in command("convert", folder, "--output", tmp_path / "out").output


def test_loops_that_end_run_in_an_init_net_and_a_run_has_no_limit(monkeypatch):
    doubling = endless_loops.counted_loop(5, make("Scale", "w", "w", scale=2.0))
    init_net = net_of(W, *doubling, *endless_loops.lstm(3))
    predictor = workspace.Predictor(init_net, net_of(*doubling, *PRODUCT.op), inputs=["x"], outputs=["y"])
    monkeypatch.setattr(time_limit, "MAX_LOOP_SECONDS", -1)
    with pytest.raises(OperatorError, match="after 0 rounds"):
        workspace.Predictor(init_net, PRODUCT)
    assert predictor.run([X])[0] == 3 * 2**10
    assert not any(op.engine for op in init_net.op)


def test_a_recurrence_that_deserves_kernels_is_refused_too(monkeypatch):
    monkeypatch.setattr(time_limit, "MAX_LOOP_SECONDS", -1)
    shapes = {"X": (100, 8, 512), "W": (1, 512, 512), "R": (1, 512, 512)}
    init_net = net_of(*(fill(*pair) for pair in shapes.items()), make("RNN", list(shapes), "w"))
    with pytest.raises(OperatorError, match=r"RNN.* loops must end"):
        workspace.Predictor(init_net, PRODUCT)


def test_a_database_may_not_wait_for_a_queue_as_it_is_loaded(tmp_path, ws):
    database = database_of(
        tmp_path, [make("CreateBlobsQueue", [], "queue"), make("DequeueBlobs", "queue", "w", timeout_secs=9)]
    )
    with pytest.raises(OperatorError, match="uses 'DequeueBlobs' as it is loaded"):
        prepare_prediction_net(database, "minidb")


@pytest.mark.parametrize("name", CAFFE2)
def test_a_loop_in_a_predict_net_is_not_run_by_a_load(name, short_limit, tmp_path):
    net = net_of(make("Copy", "x", "w"), *CAFFE2[name](), *PRODUCT.op, inputs=["x"], outputs=["y"])
    minifw.InferenceSession(folder := folder_of(tmp_path, NetDef(), net)).get_outputs()
    assert command("inspect", folder, "--shape", "1,1,1").exit_code == 0
    if find_spec("pydot") and shutil.which("dot"):
        assert command("draw", folder, "--shape", "1,1,1", "--output", tmp_path / "net.svg").exit_code == 0


def test_a_conversion_does_not_wait_for_a_loop(short_limit, tmp_path):
    net = net_of(make("Copy", "x", "w"), *CAFFE2["While"](), *PRODUCT.op, inputs=["x"], outputs=["y"])
    result = command("convert", folder_of(tmp_path, NetDef(), net), "--shape", "1,1,1", "--output", tmp_path / "out")
    assert "not checked" in result.output and "on random input, loops must end within" in result.output


@pytest.mark.parametrize("name", ONNX)
def test_a_loop_in_an_onnx_file_is_not_run_by_a_load(name, short_limit, tmp_path):
    pytest.importorskip("onnxruntime")
    (path := tmp_path / "model.onnx").write_bytes(onnx_model(ONNX[name]).SerializeToString())
    assert [y.name for y in minifw.InferenceSession(path).get_outputs()] == ["y"]
    assert "cannot" not in command("inspect", path, "--plan").output
    result = command("convert", path, "--output", tmp_path / "out")
    assert result.exit_code == 0 and "not checked" in result.output


def test_tests_within_tests_are_limited():
    """A While's cond_net is written out twice."""

    def nested(depth):
        tests = net_of(nested(depth - 1) if depth > 1 else NEGATE)
        return make("While", ["x"], [], loop_net=NetDef(), cond_net=tests)

    workspace.Predictor(net_of(W), net_of(nested(4), *PRODUCT.op))
    with pytest.raises(OperatorError, match="a cond_net within a cond_net, 30 deep; the limit is 4"):
        workspace.Predictor(net_of(W), net_of(nested(30), *PRODUCT.op))


def test_steps_within_steps_are_limited():
    with pytest.raises(OperatorError, match="a step_net within a step_net, 5 deep; the limit is 4"):
        workspace.Predictor(net_of(W, *endless_loops.recurrence(2, depth=5)), PRODUCT)


def test_a_function_that_doubles_the_loop_that_it_is_given():
    onnx = pytest.importorskip("onnx")

    def calls(depth):
        inner = calls(depth - 1).replace("y =", "u =", 1) if depth > 1 else "u = Neg(v)"
        ports = "(int64 i, bool c, float[1] v) => (bool c, float[1] u)"
        return f"y = local.twice(x, yes, many) <body = b {ports} {{ {inner} }}>"

    function = onnx.parser.parse_function("""<domain: "local", opset_import: ["": 18]> twice <body> (x, c, n) => (y) {
        h = Loop(n, c, x) <body: graph = @body>  y = Loop(n, c, h) <body: graph = @body> }""")
    models = [onnx_model(calls(depth)) for depth in (2, 21)]
    for model in models:
        model.functions.append(function)
    minifw.load(models[0])
    with pytest.raises(FormatError, match="expand to more than 1000000 nodes"):
        minifw.load(models[1])


def test_instances_of_steps_are_limited(ws):
    plan = PlanDef(name="plan", network=[net_of(W)])
    step = plan.execution_step.add(num_concurrent_instances=300).substep.add(num_concurrent_instances=300)
    step.substep.add(network=["net"])
    with pytest.raises(RuntimeError, match="runs 90000 instances of a step; the limit is 65536"):
        workspace.RunPlan(plan)


@pytest.mark.parametrize("body", [NEGATE, make("UniformFill", "w", "w")], ids=lambda op: op.type)
def test_the_rounds_of_a_loop_leave_nothing_behind(body, ws):
    blocks = []

    def count(inputs, outputs):
        if inputs[0].data % 300 == 50:
            gc.collect()
            blocks.append(sys.getallocatedblocks())

    (counting := core.Net("counting")).Python(count)(["i"], [])
    ws.run(net_of(W, *endless_loops.counted_loop(351, body, *counting.Proto().op)))
    before, after = blocks
    assert after - before < 100


def test_a_failed_loop_takes_back_all_that_it_drew(ws):
    """Its fifth round fails."""
    draw = make("UniformFill", "w", "w", device_option=core.DeviceOption(0, random_seed=1))
    ops = [make("Gather", ["table", "i"], "row"), draw, make("Add", ["w", "row"], "w")]
    body = net_of(*ops, inputs=["i", "yes", "w", "table"], outputs=["yes", "w"])
    loop = make("Loop", ["n", "yes", "w", "table"], "w", body=body, carried=1)

    def drawn(counts):
        ws.reset()
        ws.feed("n", np.int64(0))
        net = ws.create_net(net_of(W, YES, fill("table", [4]), loop))
        for count in counts:
            ws.feed("n", np.int64(count))
            with pytest.raises(OperatorError) if count > 4 else nullcontext():
                net.run()
        return ws.fetch("w")

    assert drawn([2, 9, 3]) == drawn([2, 3]) != drawn([3])


SCRIPT = """
import signal, sys
from functools import partial
import numpy as np
import minifw
from helpers.endless_loops import *
from minifw import workspace
from minifw.proto.caffe2_pb2 import PlanDef

def prepared(kind, name):
    if kind == "ONNX":
        return partial(minifw.load(onnx_model(ONNX[name])).run, np.ones(1, "f"))
    if kind == "load":
        return partial(workspace.Predictor, net_of(fill("w"), *CAFFE2[name]()), net_of(make("Mul", ["x", "w"], "y")))
    if kind == "plan":
        plan = PlanDef(network=[net_of(make("Abs", "w", "w"))])
        plan.execution_step.add(num_iter=2**62).substep.add(network=["net"][: name == "nets"])
        return partial(workspace.RunPlan, plan)
    workspace.CreateNet(net_of(make("Scale", "w", "w", scale=2.0), *CAFFE2[name]()), overwrite=True)
    return partial(workspace.RunNet, "net")

signal.signal(signal.SIGINT, signal.default_int_handler)
workspace.FeedBlob("w", np.full((1, 1, 1), 7, "f"))
runs = dict.fromkeys(sys.argv[1:])
for name in sys.argv[1:]:
    run = runs[name] = runs[name] or prepared(*name.split(": "))
    try:
        print("running", flush=True)
        run()
    except KeyboardInterrupt:
        print("stopped with", workspace.FetchBlob("w").item(), flush=True)
        input()
"""
RUNS = ["net: While in Do in If", "net: While that draws", "net: short RecurrentNetworks in each other"]
RUNS += ["plan: nets", "plan: nothing", "load: While", *["ONNX: nested"] * bool(find_spec("onnx"))]
PAUSES = [0.002, 0.01, 0.15, 0.002, 0.003, 0.005, 0.007]
"""Before each Ctrl-C. The first ones come as it plans and compiles."""


def processor_seconds(process):
    """Which a busy machine does not stretch."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_ctrl_c_stops_a_loop_and_changes_nothing():
    turns = list(product(RUNS, PAUSES))
    arguments = [sys.executable, "-c", SCRIPT, *(run for run, _ in turns)]
    with subprocess.Popen(
        arguments, cwd=Path(__file__).parents[1], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        try:
            for run, pause in turns:
                assert process.stdout.readline() == "running\n", run
                time.sleep(pause)
                before = processor_seconds(process)
                process.send_signal(signal.SIGINT)
                assert process.stdout.readline() == "stopped with 7.0\n", run
                assert processor_seconds(process) - before < 1, run
                print(file=process.stdin, flush=True)
        finally:
            watchdog.cancel()
            process.kill()
