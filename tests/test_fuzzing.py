"""A slice of the cases of bad input. Each run has a process of its own, so that a crash or a hang fails one test."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from minifw.ops.schema import REGISTRY

BUILT_IN = sum(operator.__module__.startswith("minifw.") for operator in REGISTRY.values())


def fuzz(*arguments):
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return {outcome: int(count) for count, outcome in re.findall(r"^ *(\d+) +(.*)", result.stdout, re.MULTILINE)}


def test_every_operator_runs_or_is_refused():
    counts = fuzz("operators", 20 * BUILT_IN, "--kernels", 0.05)
    assert min(counts["ran"], counts["refused"]) > 5 * BUILT_IN
    assert counts["ran on kernels"] > 50


def test_extreme_windows_on_kernels():
    assert (
        fuzz("operators", 40, "--kernels", 1, "--only", "^(Conv|ConvTranspose|MaxPool|Im2Col)$")["ran on kernels"] > 20
    )


@pytest.mark.parametrize(
    "kinds",
    [
        "^(?!onnx)",
        pytest.param("onnx", marks=pytest.mark.skipif(not find_spec("onnx"), reason="needs the onnx package")),
    ],
)
def test_damaged_files_are_read_or_refused(kinds):
    counts = fuzz("files", 300 if kinds == "onnx" else 2100, "--kernels", 0.02, "--only", kinds)
    for outcome in ("read", "refused"):
        assert sum(count for name, count in counts.items() if name.endswith(outcome)) > 30
