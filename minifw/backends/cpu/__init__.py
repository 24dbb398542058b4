"""The CPU: NumPy for definitions, and kernels compiled for this processor."""
