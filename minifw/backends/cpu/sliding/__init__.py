"""Kernels whose vectors run along the channels as a window slides: depthwise convolution, pooling and Col2Im."""
