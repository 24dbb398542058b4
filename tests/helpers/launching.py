"""Starting MPI ranks on this machine."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

MPIEXEC = Path(sys.executable).with_name("mpiexec")
needs_mpi = pytest.mark.skipif(not (find_spec("mpi4py") and MPIEXEC.exists()), reason="needs mpi4py and mpich")


def mpiexec(*arguments, cwd, **variables):
    """Run Python on two ranks. MPICH's own time limit stops the ranks too, which killing mpiexec might not."""
    launch = [MPIEXEC, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", "2"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "MPIEXEC_TIMEOUT": "150", "MINIFW_THREADS": ""}
    command = [*launch, sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True, timeout=160)
