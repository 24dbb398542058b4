"""Choosing among a convolution's algorithms by the clock, on any device."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from minifw import tuning
from minifw.backends.interface import Backend, Trace
from minifw.backends.problem import Problem
from minifw.backends.values import Value, form_of
from minifw.compiler.ir.expressions import Input
from minifw.compiler.trace.symbolic import Symbolic
from minifw.compiler.trace.tape import Tape
from minifw.refusals import require
from minifw.tensor_types import FLOAT64, INT8, Array

BFLOAT16_TOLERANCE = 2.0**-6
"""Four times the rounding error of one factor."""


class Option(NamedTuple):
    """One algorithm for one problem."""

    algorithm: str
    build: Callable[..., Symbolic]
    """From the two operands, and for bytes maybe their zero points."""
    cycles: float = 0
    """An estimate, where the back end has one. It need only order the options."""


def measure(backend: Backend, problem: Problem, option: Option, operands: Sequence[Value]) -> tuple[float, Array]:
    """The option's seconds on these operands, and its result."""
    tape = Tape(backend.lowering())
    a, b = (x.form.type for x in operands)
    inputs = [Input(a.size, a.dtype), Input(b.size, b.dtype, is_weight=problem.steady)]
    y = option.build(Symbolic(tape, inputs[0], a.shape), Symbolic(tape, inputs[1], b.shape)).dense()
    forms = [x.form for x in operands]
    outputs = [(y.expr, form_of(y.shape, y.dtype, forms[0].device))]
    executable = backend.compile(Trace(list(zip(inputs, forms, strict=True)), outputs))
    [result] = executable.run(operands)
    return min(sum(executable.profile(operands)[1]) for _ in range(tuning.SEARCH_RUNS)), result.data


def fastest(backend: Backend, problem: Problem, options: Iterable[Option], tolerance: float = 1e-4) -> int:
    """The number of the fastest option, among those that agree with the definition on random operands."""
    tolerance = BFLOAT16_TOLERANCE if problem.may_round else tolerance
    scale, tolerance = (127, 0) if problem.dtype == INT8 else (1, tolerance)
    rng = np.random.default_rng(0)
    operands = [backend.upload(rng.uniform(-scale, scale, shape).astype(problem.dtype)) for shape in problem.shapes[:2]]
    times = {}
    faults = []
    with backend.activate():
        exact = [x.data.astype(FLOAT64) for x in operands]
        expected = problem.primitive(backend.xp, *exact, problem.window, problem.groups)
        for number, option in enumerate(options):
            seconds, result = measure(backend, problem, option, operands)
            error = _norm(result - expected)
            if error <= tolerance * _norm(expected):
                times[number] = seconds
            else:
                faults.append(f"{option.algorithm} is off by {error:.3g}")
    require(times, f"no algorithm agrees with the definition: {', '.join(faults)}")
    if faults:
        logging.getLogger(__name__).warning("the search passes over wrong results for %s: %s", problem, faults)
    return min(times, key=times.__getitem__)


def _norm(x: Array) -> float:
    return float(float((x * x).sum()) ** 0.5)
