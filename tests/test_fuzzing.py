"""A slice of the cases of bad input. Each slice has a process of its own, so that a crash or a hang fails one test."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from random import Random

import numpy as np
import pytest
from helpers import fuzz_control, fuzz_operators, fuzz_plans

from minifw import core
from minifw.ops.control import loops
from minifw.ops.schema import REGISTRY
from minifw.runtime import bound

BUILT_IN = sum(operator.__module__.startswith("minifw.") for operator in REGISTRY.values())


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs the {package} package")


def fuzz(*arguments):
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return {outcome: int(count) for count, outcome in re.findall(r"^ *(\d+) +(.*)", result.stdout, re.MULTILINE)}


def test_every_operator_runs_and_is_refused():
    """It also runs on kernels, and with its gradient, unless `fuzz_operators.goals` excuses it."""
    counts = fuzz("operators", 16 * BUILT_IN, "--kernels", 0.01, "--reach")
    assert min(counts["ran"], counts["refused"]) > 5 * BUILT_IN
    assert counts["ran on kernels"] > BUILT_IN / 2


def test_extreme_windows_on_kernels():
    counts = fuzz("operators", 40, "--kernels", 1, "--only", "^(Conv|ConvTranspose|MaxPool|Im2Col)$")
    assert counts["ran on kernels"] + counts["of gradients: ran on kernels"] > 20


@pytest.mark.parametrize(
    ("kinds", "cases"),
    [
        ("^(?!onnx|net_|lmdb)", 2100),
        ("^net_", 120),
        pytest.param("^onnx", 350, marks=needs("onnx")),
        pytest.param("lmdb", 100, marks=needs("lmdb")),
    ],
)
def test_damaged_files_are_read_or_refused(kinds, cases):
    counts = fuzz("files", cases, "--kernels", 0.02, "--only", kinds)
    for outcome in ("read", "refused"):
        assert sum(count for name, count in counts.items() if name.endswith(outcome)) > 30


@pytest.mark.parametrize("kinds", ["^net", pytest.param("^onnx", marks=needs("onnxruntime"))])
def test_nested_branches_and_loops_agree_with_numpy(kinds):
    counts = fuzz("control", 42, "--only", kinds)
    assert sum(count for name, count in counts.items() if name.endswith("agreed")) > 35


@needs("onnx")
def test_the_cache_changes_no_result():
    counts = fuzz("plans", len(fuzz_plans.TOPICS))
    assert counts["took a plan from the cache"] > 5


@pytest.fixture
def run_cases(tmp_path, monkeypatch):
    """In this process, where a fault can be planted."""
    monkeypatch.chdir(tmp_path)
    return lambda fuzzer, topic, count: [[*fuzzer.check(topic, Random(seed), False)] for seed in range(count)]


def test_a_gradient_that_misses_a_round_is_found(run_cases, monkeypatch):
    monkeypatch.setattr(loops, "reversed", lambda rounds: rounds[:0:-1], raising=False)
    with pytest.raises(AssertionError, match="a gradient is wrong"):
        run_cases(fuzz_control, "net_gradient", 30)


def test_a_plan_that_serves_other_arguments_is_found(run_cases, monkeypatch):
    monkeypatch.setattr(bound, "kind_of", lambda op: op.type)
    scale = core.CreateOperator("Scale", "x", "y")
    monkeypatch.setattr(fuzz_plans, "draw", lambda *_, damaged: (scale, {"x": np.ones(3, "f")}))
    monkeypatch.setattr(fuzz_plans, "CHANGES", {"an argument": fuzz_plans.CHANGES["an argument"]})
    with pytest.raises(AssertionError, match="after a change of an argument"):
        run_cases(fuzz_plans, "operator_0", 100)


@pytest.mark.parametrize(("error", "is_allowed"), [(0.004, True), (0.1, False)])
def test_the_allowance_for_rounding_follows_the_terms(error, is_allowed):
    """Four terms of 1e4 have a sum of 0.5, which rounding may move by 3 * 4e4 * 1.2e-7."""
    op = core.CreateOperator("SumElements", "x", "y")
    inputs = {"x": np.float32([1e4, 1e4, -1e4, -9999.5])}
    assert fuzz_operators.within_rounding(op, inputs, {"y": np.float32(0.5 + error)}, ())["y"] == is_allowed
