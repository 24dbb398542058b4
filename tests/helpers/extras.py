"""Marks for tests that need an optional package or program."""

import shutil
from importlib.util import find_spec

import pytest

needs_lmdb = pytest.mark.skipif(not find_spec("lmdb"), reason="needs minifw[lmdb]")
needs_onnx = pytest.mark.skipif(not all(map(find_spec, ["onnx", "onnxruntime"])), reason="needs onnx and onnxruntime")
needs_graphviz = pytest.mark.skipif(not (find_spec("pydot") and shutil.which("dot")), reason="needs pydot and Graphviz")
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs minifw[torch]")
needs_timm = pytest.mark.skipif(not find_spec("timm"), reason="needs timm")
needs_matplotlib = pytest.mark.skipif(not find_spec("matplotlib"), reason="needs Matplotlib")

DB_TYPES = ["minidb", pytest.param("lmdb", marks=needs_lmdb)]


def marked(names, **marks):
    """Parameters, each with the marks whose key is in its name."""
    return [pytest.param(name, marks=[mark for key, mark in marks.items() if key in name]) for name in names]
