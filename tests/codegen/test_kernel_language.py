"""The kernel language, its series for exp and log, its checked mode and its compiler."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minifw.codegen import compiler, maths, target
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop, pieces, when
from minifw.codegen.kernel import Buffer, kernel
from minifw.codegen.memory import on_stack
from minifw.codegen.values import fold_lanes, transposed

RUNNABLE = [name for name in ("host", "avx2", "sse4", "neon") if target.runs_here(target.named(name))]


def run(make, *arrays, on=None):
    """Call the launch that `make` builds from a pointer to each array."""
    on = on or target.named()
    launch = make(*(Buffer(a.nbytes, slot).pointer(a.dtype) for slot, a in enumerate(arrays)))
    words, bases = np.array(list(launch.words(on.checked))), np.array([a.ctypes.data for a in arrays])
    native = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(compiler.address_of(launch.entry(on)))
    native(0, words.ctypes.data, bases.ctypes.data, 0)


@kernel
def mapped(function, *, x, y, size):
    lanes = builder().target.lanes(x.dtype)
    for i in loop(size, step=lanes):
        (y + i).store(function((x + i).load(lanes, size - i)), size - i)


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.parametrize("function", ["exp", "expm1", "log", "log1p", "tanh"])
def test_series_match_float64_to_a_few_ulps(function, name):
    magnitudes = np.concatenate([np.geomspace(1e-44, 3e38, 4001), np.linspace(0, 110, 4001), [np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes, 1 + np.linspace(-0.3, 0.4, 501)]).astype("f")
    y = np.empty_like(x)
    run(lambda a, b: mapped(getattr(maths, function), x=a, y=b, size=len(x)), x, y, on=target.named(name))
    with np.errstate(all="ignore"):
        expected = getattr(np, function)(x.astype("d")).astype("f")
    np.testing.assert_allclose(y, expected, rtol=4 * np.finfo("f").eps, atol=3e-45)


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.parametrize("size", [0, 1, 15, 16, 37])
def test_a_short_vector_touches_only_its_lanes(size, name):
    x, y = np.arange(64, dtype="f"), np.full(64, -1, "f")
    run(lambda a, b: mapped(abs, x=a, y=b, size=size), x, y, on=target.named(name))
    assert y.tolist() == [*range(size), *[-1] * (64 - size)]


@kernel
def sum_of_positive_rows(columns, *, x, y, rows):
    total = Variable(y.load())
    for row in loop(rows):
        with when((x + row * columns).load() > 0.0):
            for start, count in pieces(columns, 8):
                total.value += fold_lanes(lambda a, b: a + b, (x + row * columns + start).load(8, count))
    y.store(total.value)


def test_loops_conditions_and_variables():
    x, y = np.random.default_rng(0).integers(-9, 9, (7, 21)).astype("f"), np.zeros(1, "f")
    run(lambda a, b: sum_of_positive_rows(21, x=a, y=b, rows=7), x, y)
    assert y[0] == x[x[:, 0] > 0].sum()


@kernel
def turned(n, *, x, y):
    for i, column in enumerate(transposed([(x + i * n).load(n) for i in range(n)])):
        (y + i * n).store(column)


@pytest.mark.parametrize("n", [2, 4, 16])
def test_transposed(n):
    x, y = np.arange(n * n, dtype="f").reshape(n, n), np.empty((n, n), "f")
    run(lambda a, b: turned(n, x=a, y=b), x, y)
    assert (y == x.T).all()


@pytest.mark.parametrize(("read", "written", "faults"), [(40, 40, False), (39, 40, True), (40, 39, True)])
def test_checked_mode_refuses_an_access_past_a_buffer(read, written, faults):
    x, y = np.ones(64, "f"), np.zeros(64, "f")
    run(lambda a, b: mapped(abs, x=a, y=b, size=40), x[:read], y[:written], on=target.named(checked=True))
    seen, compiler.fault.value = compiler.fault.value, 0
    assert seen == faults
    assert not y[written:].any()


@kernel
def through_the_stack(size, *, x, y, at):
    frame = on_stack(x.dtype, size)
    (frame + at).store(x.load())
    y.store(frame.load())


def test_a_frame_of_many_pages_on_a_new_stack():
    """On Windows it would crash by stepping over the guard page, unless each page is touched in turn."""
    x, y = np.full(1, 7, "f"), np.zeros(1, "f")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run, lambda a, b: through_the_stack(1 << 16, x=a, y=b, at=0), x, y).result()
    assert y[0] == 7


def test_deciding_on_a_run_time_value_in_python_is_refused():
    x = Buffer(64).pointer(np.dtype("f"))
    with pytest.raises(TypeError, match="use `when` or `where`"):
        mapped(lambda v: v if v > 0.0 else -v, x=x, y=x, size=1).entry(target.named())
