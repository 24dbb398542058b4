"""Caffe2's base test case, and its random blobs."""

import tempfile
import unittest
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minifw import workspace
from minifw.tensor_types import Array


def rand_array(*dims: int) -> Array:
    """float32, uniform in [-0.5, 0.5)."""
    return np.array(np.random.rand(*dims) - 0.5, np.float32)


def randBlob(name: Any, type: DTypeLike, *dims: int, offset: float = 0.0) -> None:
    """Feed numbers that are uniform in [offset, offset + 1)."""
    workspace.FeedBlob(name, np.array(np.random.rand(*dims) + offset, type))


def randBlobFloat32(name: Any, *dims: int, offset: float = 0.0) -> None:
    randBlob(name, np.float32, *dims, offset=offset)


def randBlobsFloat32(names: Iterable[Any], *dims: int, offset: float = 0.0) -> None:
    for name in names:
        randBlobFloat32(name, *dims, offset=offset)


def numOps(net: Any) -> int:
    return len(net.Proto().op)


def str_compare(a: str | bytes, b: str | bytes, encoding: str = "utf8") -> bool:
    first, second = (text.decode(encoding) if isinstance(text, bytes) else text for text in (a, b))
    return first == second


class TestCase(unittest.TestCase):
    """Each test starts with the current workspace empty, and with a second one in `self.ws`."""

    def setUp(self) -> None:
        self.ws = workspace.Workspace()
        workspace.ResetWorkspace()
        self.addCleanup(workspace.ResetWorkspace)

    def make_tempdir(self) -> Path:
        """A folder that is removed after the test."""
        return Path(self.enterContext(tempfile.TemporaryDirectory()))
