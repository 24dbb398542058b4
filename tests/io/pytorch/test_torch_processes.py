"""What shows only in a process of its own: imports, threads and DistributedDataParallel."""

import subprocess
import sys

import pytest


def run(script, tmp_path, *arguments):
    (tmp_path / "script.py").write_text(script)
    result = subprocess.run([sys.executable, "script.py", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "stays in PyTorch" not in result.stderr, result.stderr
    return result.stdout


def test_minifw_imports_without_pytorch(tmp_path):
    script = """
import sys
import minifw, minifw.cli, minifw.workspace
assert "torch" not in sys.modules
sys.modules["torch"] = None
try:
    minifw.from_torch
except ModuleNotFoundError as error:
    print(error)
"""
    assert "pip install 'minifw[torch]'" in run(script, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere PyTorch's OpenMP may lack GCC's interface")
def test_it_needs_no_import_no_compiler_and_no_threads_of_its_own(tmp_path):
    script = """
import os, threading, torch
os.environ["PATH"] = os.environ["CXX"] = ""
torch.set_num_threads(3)
module = torch.nn.Conv2d(16, 16, 3)
x = torch.randn(8, 16, 32, 32)
expected = module(x)
model = torch.compile(module, backend="minifw")
y = model(x)
y.sum().backward()
assert type(y.grad_fn).__name__ == "_DifferentiableBackward"
torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)
assert not [thread for thread in threading.enumerate() if thread.name.startswith("minifw")]
torch.set_num_threads(1)
assert torch.equal(model(x), y)
"""
    run(script, tmp_path)


def test_distributed_data_parallel(tmp_path):
    """Compiled outside it, PyTorch cuts the graph at its buckets."""
    script = """
import copy, os, torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

class Own(nn.Sequential):
    def forward(self, x):  # Dynamo starts no graph in PyTorch's own files
        return super().forward(x)

def wrapped(module):
    return DistributedDataParallel(module, bucket_cap_mb=1)

def train(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Linear(600, 600), nn.BatchNorm1d(600), nn.Tanh())]
    states = []
    compiled = torch.compile(backend="minifw")
    for wrap in (wrapped, lambda module: wrapped(compiled(module)), lambda module: compiled(wrapped(module))):
        torch.compiler.reset()
        module = copy.deepcopy(Own(*layers))
        model = wrap(module)
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        torch.manual_seed(1 + rank)
        for batch in (8, 8, 5):
            optimizer.zero_grad()
            y = model(torch.randn(batch, 600))
            assert ("Differentiable" in y.grad_fn.name()) == (wrap is not wrapped), y.grad_fn
            y.square().mean().backward()
            optimizer.step()
        states.append(module.state_dict())
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=1e-4, atol=1e-5)
    distributed.destroy_process_group()

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.multiprocessing.spawn(train, (os.getcwd(),), 2)
"""
    run(script, tmp_path)
