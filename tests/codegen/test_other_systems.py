"""Kernels compile for Windows and for Arm's systems, and need nothing that is not there. None of them runs here."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest
from helpers.narrow import ZEN4
from helpers.random_nets import RandomNet

from minifw import core
from minifw.backends.cpu import threads, workers
from minifw.codegen import compiler, target
from minifw.codegen.kernel import Buffer, kernel
from minifw.codegen.memory import on_stack
from minifw.codegen.target import Target
from minifw.codegen.values import intrinsic
from minifw.tensor_types import FLOAT32
from minifw.workspace.explaining import explain

SYSTEMS = {
    "windows": replace(ZEN4, triple="x86_64-pc-windows-msvc"),
    "windows on arm": Target("aarch64-pc-windows-msvc", "generic", frozenset(["neon"])),
    "macos": Target("aarch64-apple-darwin24.0.0", "apple-m1", frozenset(["neon"])),
    "linux on arm": Target("aarch64-unknown-linux-gnu", "generic", frozenset(["neon"])),
}
POOL = [
    workers.lead(rows=0, bases=0, address=0, wanted=0),
    workers.serve(address=0, worker=0),
    workers.dismiss(address=0),
    threads._run_alone(rows=0, bases=0),
    threads._take_part(),
]
PROBE = b"__chkstk\0"
ANY_FLOATS = Buffer(64).pointer(FLOAT32)


@pytest.fixture
def system(request, monkeypatch):
    """llvmlite chooses the object format by `os.name`."""
    name = "nt" if request.param.startswith("windows") else "posix"
    monkeypatch.setattr(llvm.targets, "os", SimpleNamespace(name=name))
    monkeypatch.setattr(compiler, "_machine", cache(compiler._new_machine))
    with target.using(SYSTEMS[request.param]):
        yield target.current()


@pytest.fixture
def compiled(system, monkeypatch):
    """The object code of each of that system's functions that was to be linked."""
    objects = {}
    link_here = compiler.address_of

    def compile_only(function):
        if function.target is not system:
            return link_here(function)
        for callee in function.callees:
            compile_only(callee)
        if function.symbol not in objects:
            objects[function.symbol] = compiler.object_code(function)
            monkeypatch.setitem(compiler.addresses, function.symbol, 0)
        return 0

    monkeypatch.setattr(compiler, "address_of", compile_only)
    return objects


def training_net(ws):
    """Convolutions, attention, a recurrent layer and an embedding, with their gradients and updates."""
    weights = {"w": (32, 32, 5, 5), "depthwise": (32, 1, 3, 3), "input": (1, 64, 64), "recurrent": (1, 64, 16)}
    for name, shape in (weights | {"x": (2, 32, 16, 16), "table": (1000, 32), "lr": 1}).items():
        ws.feed(name, np.ones(shape, "f"))
    ws.feed("ids", np.arange(4))
    ws.feed("lengths", np.array([1, 3], "i"))
    ws.feed("label", np.zeros(2, "i"))
    net = core.Net("train")
    x = net.Conv(["x", "w"], pad=2, engine="WINOGRAD").Relu()
    x = net.Conv([x, "depthwise"], pad=1, group=32).MaxPool([], kernel=2, stride=2)
    x, _ = net.Reshape(x, 2, shape=[2, 32, 64])
    x = net.BatchMatMul([net.BatchMatMul([x, x], trans_b=1).Softmax([], axis=2), x])
    x = net.LSTM([x, "input", "recurrent"]).Flatten()
    x, _ = net.Concat([x, net.SparseLengthsSum(["table", "ids", "lengths"])], 2, axis=1)
    _, loss = net.SoftmaxWithLoss([x, "label"], 2)
    gradients = net.AddGradientOperators([loss])
    for name in weights:
        net.Sub([name, gradients[name]], name)
    ws.feed("moment", np.ones((1000, 32), "f"))
    net.SparseAdagrad(["table", "moment", *gradients["table"], "lr"], ["table", "moment"])
    return ws.create_net(net)


def narrow_net(ws):
    """Bytes, float16, and bfloat16 where the processor has it."""
    net = core.Net("narrow")
    for operator, dtype in [("ConvInteger", "i1"), ("Conv", "f2"), ("Conv", "f4")]:
        ws.feed(f"x{dtype}", np.ones((1, 16, 8, 8), dtype))
        ws.feed(f"w{dtype}", np.ones((16, 16, 1, 1), dtype))
        getattr(net, operator)([f"x{dtype}", f"w{dtype}"])
    return ws.create_net(net, precision="bfloat16")


@pytest.mark.parametrize("system", ["windows", "windows on arm", "macos"], indirect=True)
def test_nets_and_the_pool_compile(system, compiled, ws):
    for net in (training_net(ws), narrow_net(ws)):
        explain(ws, net.name)
    for launch in POOL:
        compiler.address_of(launch.function(system))
    kinds = {symbol.rpartition("_")[0] for symbol in compiled}
    assert {"transform_tiles", "_slide", "_in_bands", "_in_round", "_reduce_bags", "_step_rows"} <= kinds
    if system.is_x86:  # Winograd's transforms spill more than a page of AVX-512's registers
        assert any(PROBE in code for code in compiled.values())


@pytest.mark.parametrize("system", ["linux on arm"], indirect=True)
@pytest.mark.parametrize("seed", [1, 10, 11])
def test_random_nets_compile(seed, system, compiled, ws):
    model = RandomNet(seed, training=True)
    for name, array in model.arrays.items():
        ws.feed(name, array)
    explain(ws, ws.create_net(model.net).name)
    assert len(compiled) > 5
    assert {code[18] for code in compiled.values()} == {183}  # ELF's number for the machine


@pytest.mark.parametrize("system", ["linux on arm"], indirect=True)
def test_a_group_of_too_many_registers_is_not_depthwise(system, compiled, ws):
    ws.feed("x", np.ones((1, 4, 4, 96), "f"))
    ws.feed("w", np.ones((96, 1, 1, 48), "f"))
    net = core.Net("net")
    net.Conv(["x", "w"], "y", group=2, order="NHWC", engine="DEPTHWISE")
    assert [stage.algorithm for stage in explain(ws, ws.create_net(net).name)] == ["DIRECT"]


@kernel
def far_down_the_stack(*, x, at):
    frame = on_stack(FLOAT32, 1 << 14)
    (frame + at).store(x.load())
    x.store(frame.load())


@pytest.mark.parametrize("system", ["windows", "windows on arm"], indirect=True)
def test_a_large_frame_is_probed_on_windows(system):
    function = far_down_the_stack(x=ANY_FLOATS, at=0).entry(system)
    assert PROBE in compiler.object_code(function)


@kernel
def sine(*, x):
    x.store(intrinsic("sin", x.load()))


@pytest.mark.parametrize("system", SYSTEMS, indirect=True)
def test_a_call_of_a_missing_library_routine_is_refused(system):
    with pytest.raises(RuntimeError, match=r"needs \['sinf'\]"):
        compiler.object_code(sine(x=ANY_FLOATS).entry(system))


def test_an_object_whose_symbols_cannot_be_read_is_refused(monkeypatch):
    monkeypatch.setattr(llvm.targets, "os", SimpleNamespace(name="posix"))
    monkeypatch.setattr(compiler, "_machine", cache(compiler._new_machine))
    with pytest.raises(RuntimeError, match="neither ELF nor Mach-O"):
        compiler.object_code(sine(x=ANY_FLOATS).entry(SYSTEMS["windows"]))


def test_a_mac_can_run_neon(monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "arm64-apple-darwin24.0.0")
    monkeypatch.setattr(llvm, "get_host_cpu_features", dict)
    monkeypatch.setattr(target, "named", target.named.__wrapped__)
    assert target.runs_here(target.named("neon"))
