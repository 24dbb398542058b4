"""Examples of the operators that take their settings as inputs."""

import numpy as np

from helpers.operator_examples import example, ints, real

END = 2**31 - 1


def sliced(*bounds):
    return [ints(*each) for each in bounds]


example("StridedSlice", [real(5, 6), *sliced([1, -4], [END, -1], [0, -1], [1, 1])], lambda x, *_: x[1:, -4:-1], [0])
example("StridedSlice", [real(5, 3, 7), *sliced([0, 1], [9, 9], [0, 2], [2, 3])], lambda x, *_: x[::2, :, 1::3], [0])
example("StridedSlice", [real(5, 4), *sliced([-1, 9], [-END, 0], [0, 1], [-2, -1])], lambda x, *_: x[::-2, :0:-1], [0])
example("StridedSlice", [real(4, 2), *sliced([-9], [-END], [0], [-1])], lambda x, *_: x[:1], [0])
example("Expand", [real(3, 1), ints(2, 1, 4)], lambda x, _: np.broadcast_to(x, (2, 3, 4)), [0])
example("Expand", [real(2, 1, 3), ints(2, -1)], lambda x, _: np.broadcast_to(x, (2, 2, 3)), [0])
example("Tile", [real(2, 1, 3), ints(2, 3, 1)], lambda x, n: np.tile(x, n), [0], per_axis=1)
example("Squeeze", [real(1, 3, 1), ints(-1)], lambda x, _: x[..., 0], [0])
example("Squeeze", [real(1, 3, 1)], np.squeeze, [0], all_dims=1)
example("ExpandDims", [real(2, 3), ints(-1, 0)], lambda x, _: x[None, :, :, None], [0])
example("Split", [real(2, 7)], lambda x: tuple(np.split(x, [3, 6], 1)), [0], "abc", shorter_last=1)
example("Shape", [real(2, 3, 4)], lambda x: np.int64([3, 4]), start=-2)
example("Size", [real(2, 3)], lambda x: np.int64(6))
example("Alias", [real(2, 3)], lambda x: x, [0], required_shape=[-1, 3])
example("Range", [np.array(7, "i4")], lambda n: np.arange(n, dtype="i4"))
example("Range", [*map(np.array, (9, -2, -3))], np.arange)
example("Range", [*map(np.array, (0.5, 2.0, 0.25))], np.arange)
example("BatchMatMul", [real(3), real(3)], np.dot, [0, 1], broadcast=1, keepdims=0)
