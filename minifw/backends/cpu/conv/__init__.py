"""Convolution as matrix products. `algorithms.py` chooses among the ways, and the depthwise ones in `sliding/`."""
