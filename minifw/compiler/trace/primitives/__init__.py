"""The array functions that back ends have kernels for, each with its definition on real arrays."""
