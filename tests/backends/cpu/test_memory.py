import numpy as np
import pytest

from minifw.backends.cpu.memory import array_address

X = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize("array", [X, X[1], X[::-1, 1:], X[:0], X[1, 2, 3, ...], np.frombuffer(b"read only", "u1")[3:]])
def test_the_address_of_an_array_is_the_one_that_numpy_gives(array):
    assert array_address(array) == array.ctypes.data
