from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """On one thread, since OpenMP's would spin against the other processes that run tests."""
    import torch

    torch.set_num_threads(1)
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def stayed(caplog):
    """A function that gives the lines which say what stayed in PyTorch."""
    return lambda: [record.getMessage() for record in caplog.get_records("call") if record.name == "minifw.torch"]


@pytest.fixture
def nets(monkeypatch):
    """A list that gets each net as it is called."""
    from minifw.io.pytorch.piece import Piece

    called = []

    def call(piece, *args, original=Piece.__call__):
        called.append(piece.net.net)
        return original(piece, *args)

    monkeypatch.setattr(Piece, "__call__", call)
    return called
