"""Winograd's method: its transforms, its kernels, and the guard that keeps its rounding within each window."""
