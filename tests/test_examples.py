"""Every script in examples/ runs. The ones listed here also print the right answer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.extras import marked, needs_onnx, needs_timm

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("examples/*.py"))}
del SCRIPTS["detect_objects"]  # it needs a model, so `workspace/test_zoo_detector.py` runs it
TIMM = SCRIPTS.pop("fine_tune_timm")
ANSWERS = {
    "basics": "[[-2.0, 4.0, -6.0], [8.0, -10.0, 12.0]]",
    "fine_tune_onnx": "accuracy of tuned.onnx: 8",
    "lenet": "the saved model sees: [0, 1, 2, 3]",
    "pretrained_model": "green with probability 0.86",
    "python_operator": "2.00 1.00",
    "toy_regression": "y = 3.0 x0 -1.0 x1 +0.5",
}


@pytest.mark.parametrize("name", marked(SCRIPTS, onnx=needs_onnx))
def test_example(name, tmp_path):
    result = subprocess.run([sys.executable, SCRIPTS[name]], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ANSWERS.get(name, "") in result.stdout


@needs_timm
def test_fine_tuning_with_timm():
    """An architecture without a tag needs no download."""
    run = f"import helpers.torchvision_on_cpu, runpy; runpy.run_path({str(TIMM)!r})"
    alone = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", run, "resnet10t"]
    result = subprocess.run(command, cwd=Path(__file__).parent, env=alone, capture_output=True, text=True)
    assert result.returncode == 0 and "stays in PyTorch" not in result.stderr, result.stderr
    assert float(result.stdout.rpartition("accuracy: ")[2].strip("%\n")) > 80
