"""Resize, UpsampleBilinear, Erf and LogSoftmax against plain references, and their gradients against slopes."""

import math

import numpy as np
import pytest
from helpers.operator_examples import EXAMPLES, example, real
from helpers.recordings import WAYS, check, run
from test_operator_examples import in_float32

from minifw.core import CreateOperator


def sampled(*positions):
    """Linear interpolation at these positions along the last axes."""

    def reference(x):
        for axis, p in enumerate(positions, x.ndim - len(positions)):
            x = np.apply_along_axis(lambda row, p=p: np.interp(p, range(len(row)), row), axis, x)
        return x

    return reference


def case(kind, x, reference, **arguments):
    example(kind, [x], reference, wrt=[0], **arguments)
    return EXAMPLES.pop()


CASES = [
    case("Erf", real(4, 5) * [0.01, 0.04, 0.1, 1, 4], np.vectorize(math.erf)),
    case("LogSoftmax", real(2, 3, 2), lambda x: x - np.log(np.exp(x).sum(axis=(1, 2), keepdims=True))),
    case("LogSoftmax", np.zeros((1, 3)), lambda x: x - np.log(np.exp(x).sum())),
    case("Resize", real(2, 2, 4), sampled([0, 0.25, 0.75, 1], [0.5, 2.5]), scales=[2.0, 0.5]),
    case("Resize", real(2, 3), sampled([0, 0.75, 1.5, 2]), sizes=[4], coordinates="asymmetric"),
    case("Resize", real(2, 3), sampled([0, 0, 1, 1, 2, 2]), scales=[2.0], mode="nearest"),
    case("UpsampleBilinear", real(1, 2, 2, 3), sampled([0, 1], np.linspace(0, 2, 6)), width_scale=2.0),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op.type)
def test_values_and_gradients(case):
    check(case, tolerance=1e-7)
    for way in WAYS:
        check(in_float32(case), way, tolerance=1e-5)


def test_on_a_gpu(cuda):
    for each in CASES:
        check(in_float32(each), device=cuda, tolerance=1e-5)


@pytest.mark.parametrize("arguments", [{}, {"scales": [0.0]}, {"sizes": [2, 2, 2]}, {"sizes": [2], "scales": [1.0]}])
def test_impossible_resizing(arguments):
    with pytest.raises(RuntimeError, match=r"scales|last axes"):
        run([CreateOperator("Resize", "x", "y", **arguments)], {"x": real(2, 3)})
