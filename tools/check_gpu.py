"""Run the tests that need a GPU and its benchmark, from a plain checkout, within 8 minutes."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470
IMPORTS = (
    "import cupy, hypothesis, pytest, xdist, minifw.backends.cuda.backend; assert cupy.cuda.runtime.getDeviceCount()"
)
PYTEST = ["-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors", "-n", "auto", "--maxprocesses", "12"]
STAGES = [
    ("CuPy, a GPU and minifw's dependencies", 30, ["-c", IMPORTS]),
    ("Tests marked gpu", 220, [*PYTEST, "-m", "gpu"]),
    ("The benchmark", 200, ["benchmarks/gpu.py"]),
    ("The demo", 40, ["-c", "from minifw.cli import main; main()", "demo", "--device", "cuda"]),
    ("Caffe2's own tests", 100, [*PYTEST, "-n", "3", "tests/testing/test_caffe2_own_tests.py"]),
]
"""Each one's name, limit in seconds, and arguments for Python. The most important come first."""


def run(arguments: list[str], limit: float) -> str:
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, start_new_session=True) as process:
        try:
            return "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run_stage(arguments: list[str], limit: float, report: Path) -> str:
    """Tests that were all skipped have not passed."""
    if limit <= 0:
        return "not run"
    if "pytest" not in arguments:
        return run(arguments, limit)
    outcome = run([*arguments, f"--junitxml={report}"], limit)
    if outcome != "passed":
        return outcome
    counts = ElementTree.parse(report).getroot()[0].attrib
    return "not run" if counts["skipped"] == counts["tests"] else outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="the folder with Caffe2's tests")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to use for this run, without installing them")
    options, end, results = parser.parse_args(), time.monotonic() + SECONDS, []
    with tempfile.TemporaryDirectory() as folder:
        if options.wheels:
            wheels = [str(path.resolve()) for path in options.wheels.glob("*.whl")]
            run(["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", folder, *wheels], 60)
        paths = [str(ROOT), folder, *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(PYTHONPATH=os.pathsep.join(paths), MINIFW_SHARED=str(options.shared.resolve()))
        os.environ.update(PYTHONUNBUFFERED="1")
        for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:  # the benchmarks refuse them
            del os.environ[name]
        os.environ.setdefault("MINIFW_CACHE", f"{folder}/cache")
        for name, limit, arguments in STAGES:
            start = time.monotonic()
            outcome = run_stage(arguments, min(limit, end - start), Path(folder, "report.xml"))
            results.append((name, outcome, time.monotonic() - start))
            if results[0][1] != "passed":
                break
    print("\n".join(["", *(f"{name:40}{outcome:12}{seconds:4.0f} s" for name, outcome, seconds in results)]))
    if not options.shared.is_dir():
        print(f"Caffe2's own tests were not run: there is no {options.shared}")
    return any(outcome != "passed" for _, outcome, _ in results)


if __name__ == "__main__":
    sys.exit(main())
