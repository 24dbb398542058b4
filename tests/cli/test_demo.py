import re
import shutil
import struct

import numpy as np
from click.testing import CliRunner
from helpers.launching import mpiexec, needs_mpi

from minifw import workspace
from minifw.cli import main
from minifw.cli.demo import SAMPLE
from minifw.io.idx import read_images


def demo(*arguments):
    return CliRunner().invoke(main, ["demo", *map(str, arguments)], catch_exceptions=False)


def test_it_learns_and_exports_the_model_that_it_tested(tmp_path):
    result = demo("--epochs", 1, "--export", tmp_path)
    accuracy = re.search(r"^test accuracy: (\d\d\.\d)%$", result.output, re.M)[1]
    assert float(accuracy) > 60
    images, labels = read_images(SAMPLE, "t10k")
    [softmax] = workspace.Predictor(tmp_path / "init_net.pb", tmp_path / "predict_net.pb").run(
        [images[:, None].astype(np.float32) / 255]
    )
    assert f"{100 * np.mean(softmax.argmax(axis=1) == labels):.1f}" == accuracy
    again = demo("--export", tmp_path)
    assert (again.exit_code, "already holds a model" in again.output) == (1, True)


def test_it_runs_on_a_gpu_and_on_other_image_sizes(tmp_path, cuda):
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2, 5, 9) + bytes(range(90)))
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I2B", 0x801, 2, 0, 2))
    result = demo("--data", tmp_path, "--device", "cuda", "--epochs", 2)
    assert (result.exit_code, "in 3 classes" in result.output) == (0, True), result.output


def test_without_a_gpu_it_says_so(use_cupy):
    use_cupy(None)
    result = demo("--device", "cuda")
    assert (result.exit_code, result.stderr.count("\n"), "cannot use GPU 0" in result.stderr) == (1, 1, True)


def test_bad_data_gets_one_line(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_text("404")
    result = demo("--data", tmp_path)
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: cannot read .*t10k-labels-idx1-ubyte.gz: it is not an IDX file.*\n", result.output)


def test_the_sample_is_small_and_credited():
    assert sum(path.stat().st_size for path in SAMPLE.iterdir()) < 1_500_000
    assert "Zalando" in (SAMPLE / "LICENSE").read_text()


@needs_mpi
def test_two_ranks_train_together_and_one_reports(tmp_path):
    command = "from minifw.cli import main; main()"
    result = mpiexec("-c", command, "demo", "--epochs", 1, "--export", "model", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert len(lines) == len(set(lines)) == 6
    assert float(re.search(r"test accuracy: (.*)%", result.stdout)[1]) > 60
    again = mpiexec("-c", command, "demo", "--export", "model", cwd=tmp_path)
    assert (again.returncode, again.stderr.count("already holds a model")) == (1, 1)
