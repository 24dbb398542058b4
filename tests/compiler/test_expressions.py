"""Tracing leaves typed expressions, which print readably."""

from typing import get_args

import numpy as np
import pytest
from helpers.tracing import given, layer, softmax, stages_of, tracer

from minifw.backends.operations import FUNCTIONS
from minifw.compiler.ir import expressions
from minifw.compiler.ir.operations import Operation
from minifw.compiler.ir.printing import listing
from minifw.compiler.trace.primitives.indexing import take
from minifw.compiler.trace.tape import Untraceable


def test_the_union_names_every_class():
    assert set(get_args(expressions.Expr)) == set(expressions._Expr.__subclasses__())


def test_every_operation_has_code():
    assert {*get_args(Operation)} == {*FUNCTIONS, "astype", "position"}


def test_equal_expressions_are_one_but_the_two_zeros_differ():
    x = given(tracer(), 4)
    assert (x + 1).expr is (x + 1).expr
    assert (x + 0.0).expr is not (x + -0.0).expr


def test_transposes_that_cancel_leave_no_expression():
    x = given(tracer(), 2, 3, 4)
    assert x.transpose(2, 0, 1).transpose(1, 2, 0).dense().expr is x.expr


def test_a_listing_shows_each_expression_with_its_type_and_its_walks():
    xp = tracer()
    x, bias = given(xp, 2, 3), given(xp, 4)
    y = xp.concatenate([layer("first", x.T), xp.maximum(x[:1, 1:] + bias[2:], 0)])
    assert listing([y.expr]).splitlines() == [
        "%0: float32[6] = input",
        "%1: float32[4] = input",
        "%2: float32[6] = transpose(%0[3:1, 2:3])",
        "%3: float32[6] = kernel(%2) LAYER first",
        "%4: float32[2] = add(%0[2:1 from 1], %1[2:1 from 2])",
        "%5: float32[2] = at_least(%4, 0.0)",
        "%6: float32[6] = place(%3) at [6:1]",
        "%7: float32[2] = place(%5) at [2:1 from 6]",
        "%8: float32[8] = assemble(%6, %7)",
    ]


def test_a_stage_prints_what_it_computes_and_stores():
    xp = tracer()
    stage = stages_of(softmax(xp, given(xp, 4, 8)))[1]
    assert repr(stage).splitlines() == [
        "stage over 32 positions, stores %3, %4",
        "    %2: float32[32] = subtract(%0, %1[4:1, 8:0])",
        "    %3: float32[32] = exp(%2)",
        "    %4: float32[4] = reduce(%3) by add over the middle of (4, 8, 1)",
    ]


def test_a_primitive_runs_its_definition_on_real_arrays_and_needs_a_lowering_on_symbolic_ones():
    assert take(np, np.array([5, 6, 7]), np.array([2, 0]), 0).tolist() == [7, 5]
    xp = tracer()
    with pytest.raises(Untraceable, match="take on this device"):
        take(xp, given(xp, 3), np.array([2, 0]), 0)
