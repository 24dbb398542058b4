"""Each of the GPU's algorithms against the references that the CPU's are held to."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import recordings
from helpers.convolution_reference import Convolution, in_order
from helpers.gpu import cudnn_stand_in, gpu_emulator
from helpers.sampling import sample
from hypothesis import Phase, given, settings
from ops import test_recordings
from ops.nn import test_convolution as conv
from ops.nn import test_pooling_and_columns as pooling
from ops.nn.test_convolution import planar, random
from testing import test_caffe2_own_tests as caffe2

from minifw import core, tuning, workspace
from minifw.backends.cuda import cudnn, loops
from minifw.backends.cuda.precision import Precision
from minifw.backends.problem import Problem
from minifw.codegen import ptx
from minifw.codegen.kernel import Buffer
from minifw.compiler.ir.formula import Formula, Instruction
from minifw.compiler.ir.sink import Sink
from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.primitives.convolution import convolve, convolve_data_gradient, convolve_filter_gradient
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.proto.caffe2_pb2 import NetDef
from minifw.tensor_types import FLOAT16, FLOAT32, UINT8
from minifw.testing.case import Case
from minifw.workspace.explaining import explain

# Shrinking would compile kernels by the thousand. The fixtures hold nothing that one example could leave to the next.
some_examples = settings(max_examples=settings().max_examples // 4, phases=[Phase.generate])


@pytest.fixture
def with_cudnn(emulated, monkeypatch):
    if emulated:
        monkeypatch.setitem(sys.modules, "cudnn", cudnn_stand_in)
    else:
        pytest.importorskip("cudnn")


def check(device, engine, reference, x, w, *, order="NHWC", tolerance=1e-5, may_decline=False, **arguments):
    """The three passes, which must all run on the engine's algorithm, unless that may decline them."""
    fused = arguments.get("fuse_relu_before_depthwise_conv")
    seen, b = np.maximum(x, 0) if fused else x, random(len(w), dtype=x.dtype)
    y = reference.forward(seen, w, b)
    dx, dw = reference.gradients(seen, w, dy := random(*y.shape, dtype=x.dtype))
    arguments |= reference.arguments(w) | {"order": order, "engine": engine}
    ops = [
        core.CreateOperator("Conv", ["X", "W", "b"], "Y", **arguments),
        core.CreateOperator("ConvGradient", ["X", "W", "dY"], ["dW", "dX"], no_bias=True, **arguments),
    ]
    wanted = {"Y": y, "dW": dw, "dX": dx * (x > 0) if fused else dx}
    case = Case(ops, {k: in_order(a, order) for k, a in {"X": x, "W": w, "b": b, "dY": dy}.items()}, wanted, device)
    for (name, expected), actual in zip(wanted.items(), case.run(), strict=True):
        assert actual.dtype == x.dtype
        atol = tolerance * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(actual, in_order(expected, order), rtol=0, atol=atol, err_msg=f"{name} by {engine}")
    used = case.algorithms() - {"FUSED", "TRANSPOSE"}
    assert not len(x) or not engine or may_decline or used == {engine}
    return used


@some_examples
@given(case=conv.convolutions(), order=conv.orders)
@pytest.mark.parametrize("engine", ["DIRECT", "CUBLAS"])
def test_any_convolution(engine, cuda, case, order):
    check(cuda, engine, *case[:3], order=order)


@some_examples
@given(case=conv.convolutions(most=3))
def test_any_convolution_by_cudnn(cuda, emulated, with_cudnn, case):
    reference, x, w, _ = case
    reference.pads = list(map(max, zip(reference.pads, reference.pads[x.ndim - 2 :], strict=False))) * 2
    check(cuda, "CUDNN", reference, x, w, may_decline=not emulated)  # the real one may have no plan


def test_unequal_pads_never_go_to_cudnn(cuda, with_cudnn):
    reference = Convolution([3, 3], [0, 1, 1, 1], [1, 1])
    assert check(cuda, "CUDNN", reference, random(2, 5, 6, 7), random(2, 5, 4, 3), may_decline=True) == {"CUBLAS"}


@pytest.mark.parametrize("name", conv.PADDLE)
def test_paddle_convolution(name, cuda):
    check(cuda, "CUBLAS", *conv.paddle(*conv.PADDLE[name]))


@pytest.mark.parametrize("name", conv.PADDLE_DEPTHWISE)
def test_paddle_depthwise_with_relu(name, cuda):
    check(cuda, "DEPTHWISE", *conv.paddle(*conv.PADDLE_DEPTHWISE[name]), fuse_relu_before_depthwise_conv=True)


@pytest.mark.parametrize("name", conv.MEGENGINE)
def test_megengine_groups(name, cuda):
    channels, filters, reference = conv.MEGENGINE[name]
    check(cuda, "CUBLAS", reference, random(2, channels, 7, 7), random(filters, channels // reference.group, 3, 3))


@pytest.mark.parametrize("name", [*conv.MEGENGINE, "depthwise"])
def test_int8_is_exact(name, cuda):
    channels, filters, reference = conv.MEGENGINE.get(name, (8, 16, planar(pad=1, group=8)))
    rng = np.random.default_rng(0)
    x = rng.integers(-128, 128, (2, channels, 7, 7), np.int8)
    w = rng.integers(-128, 128, (filters, channels // reference.group, 3, 3), np.int8)
    x[0], w[0], w[1] = -128, -128, 127
    op = core.CreateOperator("Conv", ["X", "W"], "Y", engine="DIRECT", **reference.arguments(w))
    conv.kit.assertAlgorithm(cuda, op, [x, w], "DIRECT")
    [y] = Case([op], {"X": x, "W": w}, ["Y"], cuda).run()
    np.testing.assert_array_equal(y, reference.forward(x, w).astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("image", "kernel", "channels", "multiplier"),
    [((3, 37), (7, 7), 64, 1), ((2, 16), (31, 31), 8, 1), ((9, 5), (3, 5), 12, 2), ((45,), (41,), 2, 1)],
)
def test_large_depthwise_kernels(image, kernel, channels, multiplier, cuda):
    reference = Convolution([1] * len(image), [k // 2 for k in kernel] * 2, [1] * len(image), channels)
    check(cuda, "DEPTHWISE", reference, random(2, channels, *image), random(channels * multiplier, 1, *kernel))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-13)])
@pytest.mark.parametrize("engine", ["DEPTHWISE", "CUBLAS"])
def test_other_float_types(engine, dtype, tolerance, cuda):
    x, w = random(2, 16, 6, 5, dtype=dtype), random(16, 4, 3, 3, dtype=dtype)
    check(cuda, engine, planar(pad=1, group=4), x, w, tolerance=tolerance)


def test_float16_by_cudnn(cuda, with_cudnn):
    x, w = random(2, 16, 6, 5, dtype="f2"), random(16, 4, 3, 3, dtype="f2")
    check(cuda, "CUDNN", planar(pad=1, group=4), x, w, tolerance=1e-3)


def test_float64_never_goes_to_cudnn(cuda, with_cudnn):
    x, w = random(2, 16, 6, 5, dtype="f8"), random(16, 16, 3, 3, dtype="f8")
    assert check(cuda, "CUDNN", planar(), x, w, tolerance=1e-13, may_decline=True) == {"CUBLAS"}


def test_a_batch_is_unfolded_in_parts(cuda, monkeypatch):
    monkeypatch.setattr(tuning, "GPU_COLUMN_ELEMENTS", 2 * 16 * 9 * 4)
    check(cuda, "CUBLAS", planar(group=2), random(5, 4, 6, 6), random(6, 2, 3, 3))


@pytest.mark.parametrize(
    ("group", "kernel", "algorithm"), [(1, 3, "CUDNN"), (2, 3, "CUDNN"), (1, 1, "CUBLAS"), (16, 3, "DEPTHWISE")]
)
def test_the_default_algorithm(group, kernel, algorithm, cuda, with_cudnn):
    net = core.Net("conv")
    net.Conv(["X", "W"], "Y", kernel=kernel, group=group, order="NHWC", device_option=cuda)
    workspace.FeedBlob("X", random(1, 8, 8, 16), cuda)
    workspace.FeedBlob("W", random(16, kernel, kernel, 16 // group), cuda)
    workspace.CreateNet(net)
    assert [stage.algorithm for stage in workspace.Explain(net) if stage.algorithm != "TRANSPOSE"] == [algorithm]


def test_exhaustive_search_drops_a_candidate_that_is_quick_and_wrong(cuda, with_cudnn):
    check(cuda, "", *conv.paddle(*conv.PADDLE["plain"]), exhaustive_search=True)
    assert "NUMPY" not in check(cuda, "", *conv.paddle(*conv.PADDLE["group"]), exhaustive_search=True)


@pytest.mark.parametrize("engine", ["CUBLAS", "CUDNN"])
def test_tf32_is_off_unless_the_engine_allows_it(engine, cuda, emulated, with_cudnn):
    x, w = np.full((8, 64, 8, 8), 1 + 2.0**-12, "f"), np.ones((64, 64, 1, 1), "f")  # TF32 has 10 bits

    def total(engine):
        op = core.CreateOperator("Conv", ["X", "W"], "Y", kernel=1, engine=engine)
        return {*Case([op], {"X": x, "W": w}, ["Y"], cuda).run()[0].flat}

    assert total(engine) == {64 + 2.0**-6}
    assert total(f"{engine},TENSORCORE") in ([{64}] if emulated else [{64}, total(engine)])


@pytest.mark.parametrize(("kind", "geometry"), [("FC", {}), ("Conv", {"kernel": 1})])
def test_float16_is_summed_in_float32_unless_float16_compute_is_set(kind, geometry, cuda):
    x = np.full((1, 4, 1, 1), 30000, np.float16)  # the sum overflows float16

    def total(**arguments):
        op = core.CreateOperator(kind, ["X", "W", "b"], "Y", engine="CUBLAS", **geometry, **arguments)
        return Case([op], {"X": x, "W": np.ones_like(x), "b": np.float16([-60000])}, ["Y"], cuda).run()[0].item()

    assert (total(), total(float16_compute=True)) == (60000, np.inf)


@pytest.mark.parametrize("engine", ["DEPTHWISE", "CUBLAS", "CUDNN"])
def test_a_convolution_with_float16_compute(engine, cuda, request):
    if engine == "CUDNN":
        request.getfixturevalue("with_cudnn")
    x, w = random(2, 16, 6, 5, dtype="f2"), random(16, 4, 3, 3, dtype="f2")
    check(cuda, engine, planar(pad=1, group=4), x, w, tolerance=1e-2, float16_compute=True)  # 60 roundings of 5e-4


@pytest.mark.parametrize(
    "test",
    [
        pooling.test_max_pool_gives_the_gradient_to_the_first_maximum,
        pooling.test_average_pool,
        pooling.test_im2col_and_col2im,
    ],
)
def test_pooling_and_columns(test, cuda, monkeypatch):
    monkeypatch.setattr(pooling, "CPU", cuda)
    monkeypatch.setattr(pooling, "settings", lambda **_: some_examples)
    test("WINDOW", None)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((70001,), [0]),
        ((3, 4100, 8), [1]),
        ((5, 300), [1]),
        ((130, 3, 70), [0, 2]),
        ((200, 5), [0]),
        ((1000, 148), [0]),
        ((37, 11, 12), [1]),
    ],
)
def test_long_reductions(shape, axes, cuda):
    x = random(*shape)
    x.flat[-1] = np.nan if len(shape) > 1 else 2
    ops = [core.CreateOperator(f"Reduce{f}", "X", f, axes=axes, keepdims=0, engine="FUSED") for f in ("Sum", "Max")]
    total, largest = Case(ops, {"X": x}, ["Sum", "Max"], cuda).run()
    np.testing.assert_allclose(total, x.sum(tuple(axes), "d"), rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(largest, x.max(tuple(axes)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_as_many_reductions_as_a_stage_can_have(dtype, cuda):
    x, scales = random(300, 8, dtype=dtype), range(2, 2 + tuning.MAX_FUSED_ROOTS)
    ops = [core.CreateOperator("Scale", "X", f"X{k}", scale=float(k)) for k in scales]
    ops += [core.CreateOperator("ReduceSum", f"X{k}", f"Y{k}", axes=[0], keepdims=0) for k in scales]
    ws = workspace.Workspace()
    ws.feed("X", x, cuda)
    ws.create_net(NetDef(name="sums", op=ops, device_option=cuda, external_output=[f"Y{k}" for k in scales])).run()
    for k in scales:
        np.testing.assert_allclose(ws.fetch(f"Y{k}"), k * x.sum(0, "d"), atol=1e-3)


@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
def test_batched_products(trans_a, trans_b, cuda):
    a, b = random(2, 3, 4, 5), random(3, 5, 6)
    given = {"A": a.mT.copy() if trans_a else a, "B": b.mT.copy() if trans_b else b}
    op = core.CreateOperator(
        "BatchMatMul", [*given], "Y", trans_a=trans_a, trans_b=trans_b, broadcast=1, engine="CUBLAS"
    )
    case = Case([op], given, ["Y"], cuda)
    np.testing.assert_allclose(case.run()[0], a @ b, atol=1e-5)
    assert "CUBLAS" in case.algorithms()


def test_no_high_product_reaches_the_assembler_bare(cuda):
    """If one did, this Col2Im would read far outside its columns."""
    case = test_recordings.cases("Im2Col")[7]
    recordings.check(case, "created", cuda)
    ws = recordings.run(recordings.backward(case)[0], recordings.feeds(case), "created", device=cuda)
    code = "".join(ptx.compiled(f).decode() for stage in explain(ws, "net") for f in stage.functions)
    lines = [line for line in code.splitlines() if "mul.hi.u32" in line]
    assert lines and all("min.u32" in line for line in lines)


@test_recordings.every_file
def test_recordings_on_kernels(name, cuda, emulated):
    cases = test_recordings.cases(name)
    for case in sample(cases, ceil_div(len(cases), 2) if emulated else 1):
        recordings.check(case, "created", cuda)


@pytest.mark.gpu_emulated
@pytest.mark.parametrize("prefix", ["000", "003", "004"])
def test_caffe2_own_tests(prefix, shared, tmp_path):
    """On a real GPU they run as they are, and find it by themselves."""
    [page] = shared.glob(f"seeds/{prefix}_*.txt")
    (tmp_path / "original.py").write_text(caffe2.source(page.read_text(encoding="utf-8")), encoding="utf-8")
    before = f"import sys; sys.path += {sys.path}; from helpers.gpu import cupy_stand_in as cp"
    before += "; sys.modules.update(cupy=cp, cudnn=None)"
    before += "; import minifw.tuning; minifw.tuning.LARGE_WORK = 0"  # so that all work gets kernels
    before += "\nfrom helpers import fallbacks; watching = fallbacks.only_named(); watching.__enter__()"
    runner = caffe2.RUNNER.replace("database=None", "database=None, max_examples=3, phases=[Phase.generate]")
    no_more = "import hypothesis; hypothesis.settings = lambda **_: lambda test: test"
    runner = runner.replace("unittest.main(", f"{no_more}\nunittest.main(exit=False, module=")
    after = "assert cp.gpu_emulator.unassembled; cp.gpu_emulator.assemble()"
    result = subprocess.run(
        [sys.executable, "-c", before + runner + after], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr[-4:]) == (0, "\nOK\n"), result.stderr


@pytest.mark.gpu_emulated
def test_the_last_threads_of_a_tensor_beyond_32_bits_reach_its_end():
    rows, columns = 2**22 + 1, 1025
    x, row = np.zeros((rows, columns), np.uint8), np.arange(columns).astype(np.uint8)  # no page is touched but the last
    x[-1] = 7
    reads = [Instruction("operand", (i,), UINT8) for i in (0, 1)]
    formula, whole = Formula((*reads, Instruction("add", (0, 1), UINT8)), (2,), ()), ((x.size, 1),)
    at_x, at_row = (Buffer(array.nbytes).pointer(UINT8) for array in (x, row))
    sink = Sink(formula, x.size, [whole, ((rows, 0), (columns, 1)), whole], operands=[at_x, at_row], stores=[at_x])
    launch = loops.loop_launch(sink)
    gpu_emulator.run_threads(launch, [a.ctypes.data for a in (x, row, x)], range(x.size - columns, x.size + 100))
    np.testing.assert_array_equal(x[-2:], [0 * row, row + 7])
    assert "mul.wide.u32" in ptx.compiled(ptx.entry(launch)).decode()  # the thread's number has 64 bits


@pytest.mark.gpu
def test_a_tensor_beyond_32_bits():
    cupy, device = pytest.importorskip("cupy"), core.DeviceOption(workspace.GpuDeviceType)
    if cupy.cuda.Device(0).mem_info[0] < 24 << 30:
        pytest.skip("needs 24 GB on the GPU")
    x, ws = cupy.zeros((33, 1024, 1024, 64), np.float16), workspace.Workspace()
    x[-1, -1, -1] = 3
    ws.feed("X", x, device)
    ws.feed("W", np.ones((64, 3, 3, 1), np.float16), device)
    arguments = {"kernel": 3, "pad": 1, "order": "NHWC", "device_option": device}
    ws.run(core.CreateOperator("DepthwiseConv", ["X", "W"], "Y", **arguments))
    y = ws.blobs["Y"].value.data
    assert (y[-1, -3:, -1, -1].tolist(), float(y[0].max())) == ([0, 3, 3], 0)


@pytest.mark.gpu_emulated
@pytest.mark.parametrize("primitive", [convolve, convolve_data_gradient, convolve_filter_gradient], ids=repr)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_real_frontend_takes_the_graphs(primitive, rank):
    """With cuDNN's library as well, they are checked and built. Choosing a plan needs a device."""
    frontend = pytest.importorskip("cudnn")
    offered = {name for name in vars(cudnn_stand_in.pygraph) if not name.startswith("_")}
    assert offered - {*dir(frontend.pygraph)} == {"STEPS"}
    assert {*cudnn_stand_in.numerical_note.__members__} <= {*frontend.numerical_note.__members__}
    window = Window([Axis(9, 5, 3, 2, 1, 1), Axis(8, 4, 3, 1, 2, 0), Axis(6, 2, 2, 3, 1, 0)][:rank])
    for dtype in (FLOAT32, FLOAT16):
        graph = cudnn.describe(
            frontend, 0, Problem(primitive, 2, window, 2, 4, 8, dtype, False), Precision(dtype, FLOAT32)
        )
        try:
            frontend.backend_version()
        except RuntimeError:
            continue
        graph.validate()
        graph.build_operation_graph()


@pytest.mark.gpu_emulated
def test_the_assembler_is_there_and_refuses_bad_ptx():
    if not gpu_emulator.ptxas():
        pytest.skip("needs minifw[dev]")
    gpu_emulator.unassembled["bad"] = ".version 7.0\n.target sm_75\n.visible .entry bad() { add.f32 %x, %y; }"
    with pytest.raises(AssertionError, match="ptxas"):
        gpu_emulator.assemble()


def test_a_loop_with_more_than_4_kb_of_arguments(cuda):
    inputs = {f"x{i}": np.full(3, i, "f") for i in range(560)}
    [y] = Case([core.CreateOperator("Sum", list(inputs), "Y", engine="FUSED")], inputs, ["Y"], cuda).run()
    np.testing.assert_array_equal(y, [sum(range(560))] * 3)


def test_the_weights_of_attention_are_not_narrowed_to_float16(cuda):
    """There the second would be 0."""
    columns = {"Q": [1], "K": [0, -18], "V": [0, 60000]}
    inputs = {name: np.float16(x).reshape(1, 1, -1, 1) for name, x in columns.items()}
    [y] = Case([core.CreateOperator("Attention", list(inputs), "Y", engine="CUBLAS")], inputs, ["Y"], cuda).run()
    assert y.item() == np.float16(60000 / (1 + np.exp(18)))
