"""Arithmetic: elementwise functions, reductions and matrix products."""
