"""Tensors of bytes that stand for real numbers, and the layers that compute on them."""
