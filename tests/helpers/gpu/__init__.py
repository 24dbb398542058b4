"""Stand-ins for CuPy, CUDA and cuDNN, on which the GPU's code runs on the host."""

import pytest

GPUS = [pytest.param("stand-in", marks=pytest.mark.gpu_emulated), pytest.param("real", marks=pytest.mark.gpu)]
"""The parameters of a fixture that runs on the stand-in for CuPy, and again on a real GPU if there is one."""
