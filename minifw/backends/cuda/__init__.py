"""An NVIDIA GPU. CuPy holds the memory and runs the definitions; our kernels, cuBLAS and cuDNN run the rest."""
