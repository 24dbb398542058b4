"""Stand-ins for CuPy, CUDA and cuDNN, on which the GPU's code runs on the host."""
