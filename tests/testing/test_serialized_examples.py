import unittest

import numpy as np
import pytest
from hypothesis import strategies as st

from minifw import core
from minifw.ops import Operator
from minifw.ops.schema import REGISTRY
from minifw.testing import hypothesis_test_util as hu
from minifw.testing import serialized_test_util as serial


class _Times(Operator, inputs="X", outputs="Y"):
    factor, gradient_type = 1, ""

    def infer(self, x):
        return [x]

    def forward(self, ctx, x):
        return [x * self.factor]

    def gradient(self, g):
        return [g.op(self.gradient_type, [g.dy()], [g.dx()])]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a test of an operator that scales by `factor`, and whose reference follows it. It gives the failures."""

    def run(factor=2, gradient="Times"):
        class Scaling(serial.SerializedTestCase):
            def get_output_dir(self):
                return tmp_path

            @serial.given(n=st.integers(0, 4), **hu.gcs_cpu_only)
            def test(self, n, gc, dc):
                op = core.CreateOperator("Times", "X", "Y", engine="NUMPY")
                self.assertReferenceChecks(gc, op, [np.arange(n, dtype="f4")], lambda x: [x * factor], threshold=0.01)

        _Times.factor, _Times.gradient_type = factor, gradient
        monkeypatch.setitem(REGISTRY, "Times", _Times)
        Scaling("test").run(result := unittest.TestResult())
        return "".join(text for _, text in result.failures + result.errors)

    return run


def test_nothing_is_recorded_unless_asked(run, tmp_path):
    assert run() == run(factor=3) == ""
    assert not any(tmp_path.iterdir())


def test_later_runs_are_held_to_the_largest_example(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MINIFW_RECORD", "1")
        assert run() == ""
    [file] = tmp_path.iterdir()
    with np.load(file) as example:
        assert example["out/0"].tolist() == [0, 2, 4, 6]
    assert run() == run(factor=2.01) == ""
    assert "If the change is meant, run with MINIFW_RECORD=1" in run(factor=3)
    assert "the gradient operators have changed" in run(gradient="Copy")
