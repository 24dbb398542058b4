"""A definition leaves no thread of NumPy's spinning, and the user's own setting stands afterwards."""

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from minifw import core
from minifw.ops import Operator
from minifw.ops.schema import REGISTRY
from minifw.system import blas

LIBRARIES = ThreadpoolController().select(user_api="blas")
NUMPYS = [library for library in LIBRARIES.lib_controllers if "numpy" in library.filepath]
pytestmark = pytest.mark.skipif(not NUMPYS, reason="this NumPy does not bring a BLAS of its own")


def threads():
    return NUMPYS[0].num_threads


class CountsThreads(Operator, abstract=True, inputs="X", outputs="Y"):
    def infer(self, x):
        return [x]

    def forward(self, ctx, x):
        return [np.full(np.asarray(x).shape, threads(), "f")]


@pytest.mark.parametrize("is_created", [False, True])
def test_a_definition_runs_on_one_thread(ws, monkeypatch, is_created):
    monkeypatch.setitem(REGISTRY, "Negative", CountsThreads)
    net = core.Net("net")
    net.Negative("x", "y")
    ws.feed("x", np.zeros((200, 200), "f"))
    with LIBRARIES.limit(limits=3):
        ws.create_net(net).run() if is_created else ws.run(net)
        assert (ws.fetch("y").max(), threads()) == (1, 3)


def test_callers_may_leave_in_any_order():
    with LIBRARIES.limit(limits=3):
        first, second = blas.on_one_thread(), blas.on_one_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == 1
        second.__exit__(None, None, None)
        assert threads() == 3
