"""Caffe2's own operator tests pass unchanged. They were saved from web pages, whose furniture is stripped here."""

import re
import subprocess
import sys

import pytest

# The tests run as a user's would, with the kit's own settings, except that they draw the same examples every time.
RUNNER = """
import sys, unittest
import minifw.compat
minifw.compat.install()
import caffe2.python.hypothesis_test_util
from hypothesis import Phase, settings
settings.register_profile("seeded", settings.get_profile("minifw"), derandomize=True, database=None)
settings.load_profile("seeded")
unittest.main("original", argv=sys.argv[:1])
"""


def _indented(lines):
    """A file of one test class that has lost its indentation. Each block inside a test is one statement, save one."""
    level, brackets, blocks = 0, 0, []  # the statements left in each open block
    for line in lines:
        indent = ""
        if not brackets and not line.startswith("#"):
            level = 1 if line.startswith(("@", "def ")) else 2 if level and "__main__" not in line else 0
            indent = "    " * (level + len(blocks))
            if line.startswith(("for ", "if ", "else:")):
                blocks.append(2 if line == 'if order == "NCHW":' else 1)
            elif blocks:
                blocks = [1] if blocks == [2] else []
        brackets += line.count("(") - line.count(")")
        yield indent + line


def source(text):
    lines = [line for line in text.splitlines() if not re.fullmatch(r"\d*|\|", line)]
    lines = lines[next(i for i, line in enumerate(lines) if line.startswith(("import ", "from "))) :]
    return "\n".join(lines if any(line.startswith(" ") for line in lines) else _indented(lines))


@pytest.mark.parametrize(("prefix", "tests"), [("000", "1 test"), ("003", "2 tests"), ("004", "2 tests")])
def test_it_passes(prefix, tests, shared, tmp_path):
    [page] = shared.glob(f"seeds/{prefix}_*.txt")
    (tmp_path / "original.py").write_text(source(page.read_text(encoding="utf-8")), encoding="utf-8")
    result = subprocess.run([sys.executable, "-c", RUNNER], cwd=tmp_path, capture_output=True, text=True)
    assert re.search(rf"Ran {tests} in .*\n\nOK\n$", result.stderr), result.stderr
