"""A random program of nested branches and loops gives the results and the gradients that plain NumPy gives."""

from functools import partial

import numpy as np

from helpers import recordings
from helpers.damaged_operators import random_array
from helpers.programs.as_nets import as_net
from helpers.programs.evaluating import Evaluation, Undecided
from helpers.programs.statements import SHAPE, VARIABLES, constants, random_floats, random_program
from minifw import core
from minifw.backends.stage_info import DEFINITION
from minifw.cli.peer import on_onnxruntime
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.nets import with_nested
from minifw.workspace import Predictor

OUTPUTS = [f"{name}_out" for name in VARIABLES]


def _require_close(what, got, expected, allowance):
    assert got.shape == expected.shape, f"{what} has the shape {got.shape}"
    assert (abs(got - expected) <= allowance).all(), f"{what} is wrong\n{got}\n{expected}"


def _check_results(what, results, expected):
    for name, y in zip(VARIABLES, results, strict=True):
        _require_close(f"{what} result", y, expected.results[name], expected.allowance)


def _check_in_onnxruntime(model, arrays, expected):
    run = on_onnxruntime(model.SerializeToString(), threads=1, optimises=False)
    _check_results("onnxruntime's", run({x.name: arrays[x.name] for x in model.graph.input}), expected)


def _on_engine(net, compiled):
    for op in () if compiled else with_nested(net.op):
        op.engine = DEFINITION
    return net


def _check_forward(rng, init_net, net, arrays, expected, compiled):
    _on_engine(net, compiled)
    if rng.random() < 0.5:
        predictor = Predictor(init_net, net, inputs=None if init_net.op else net.external_input)
        for _ in range(2):
            _check_results("the Predictor's", predictor.run([arrays[x] for x in predictor.inputs]), expected)
    else:
        ws = recordings.run(net.op, arrays, rng.choice(recordings.WAYS), recordings.run(init_net.op, {}))
        _check_results("the net's", map(ws.fetch, OUTPUTS), expected)


def _check_gradients(rng, init_net, net, arrays, expected, compiled):
    chosen = rng.sample(VARIABLES, rng.randint(1, len(VARIABLES)))
    seeds = {name: random_array(rng, SHAPE, arrays["bias"].dtype).clip(-1, 1) for name in chosen}
    trained = core.Net(net)
    gradients = trained.AddGradientOperators({f"{name}_out": f"{name}_seed" for name in seeds})
    ws = recordings.run(init_net.op, {})
    arrays = arrays | {f"{name}_seed": dy for name, dy in seeds.items()}
    recordings.run(_on_engine(trained.Proto(), compiled).op, arrays, rng.choice(recordings.WAYS), ws)
    _check_results("the trained net's", map(ws.fetch, OUTPUTS), expected)
    for name, dx in expected.gradients(seeds).items():
        got = ws.fetch(gradients[name]) if name in gradients else np.zeros_like(dx)
        _require_close("a gradient", got, dx, expected.allowance * sum(dy.size for dy in seeds.values()))


def _imported(rng, program, floats, arrays, expected):
    """onnxruntime confirms that the model means the program."""
    from helpers.programs.as_onnx import as_onnx
    from minifw.io.onnx import from_onnx

    model = as_onnx(rng, program, floats)
    _check_in_onnxruntime(model, arrays, expected)
    return from_onnx(model)


def _check_export(rng, init_net, net, arrays, expected, compiled):
    from minifw.io.onnx import to_onnx

    inputs = {name: arrays[name] for name in net.external_input}
    shapes = {name: (*x.shape[:1], None, *x.shape[2:]) if x.ndim == 3 else x.shape for name, x in inputs.items()}
    model = to_onnx(init_net, net, shapes, {name: x.dtype for name, x in inputs.items()})
    _check_in_onnxruntime(model, arrays, expected)


def _as_nets(rng, program, *_, leaks=True):
    return NetDef(), as_net(rng, program, leaks)


TOPICS = {
    "net": (_as_nets, _check_forward),
    "net_gradient": (_as_nets, _check_gradients),
    "onnx": (_imported, _check_forward),
    "onnx_gradient": (_imported, _check_gradients),
    "onnx_export": (partial(_as_nets, leaks=False), _check_export),
}


def check(topic, rng, compiled):
    make_nets, check_nets = TOPICS[topic]
    program = random_program(rng, recurs=check_nets is not _check_export)
    floats = random_floats(rng, dtype := rng.choice(["f4", "f4", "f8"]))
    arrays = floats | constants(dtype)
    try:
        expected = Evaluation(program, floats)
    except Undecided:
        yield "left undecided by rounding"
        return
    try:
        check_nets(rng, *make_nets(rng, program, floats, arrays, expected), arrays, expected, compiled)
    except BaseException as fault:
        fault.add_note(str(program))
        raise
    yield f"{topic} agreed"
    if compiled and check_nets is not _check_export:
        yield "  ran on kernels"
