"""Kernels that go through their arrays once: fused formulas, transposes and indexing."""
