import unittest

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minifw.testing import hypothesis_test_util as hu


@given(st.data(), st.sampled_from(["f2", "f4", "f8", "i4", "i8", "?"]))
def test_tensors_keep_to_their_bounds(data, dtype):
    a, b = data.draw(hu.tensors(2, min_dim=2, max_dim=3, dtype=dtype, min_value=2, max_value=3))
    assert (a.shape, a.dtype) == (b.shape, dtype)
    assert {a.ndim, *a.shape} <= {2, 3}
    assert abs(a).max() <= 1 if dtype[0] == "f" else a.min() >= 0


@given(hu.tensor1d(3, 4, elements=st.floats(0.1, 0.3)), hu.arrays([5], elements=hu.floats(0.1, 0.3), unique=True))
def test_elements_of_any_width_fit_float32(x, distinct):
    assert x.dtype == np.float32 and len(x) in (3, 4) and len(set(distinct)) == 5
    assert all(np.float32(0.1) <= value <= np.float32(0.3) for value in (*x, *distinct))


@given(hu.segmented_tensor(allow_empty=True), hu.lengths_tensor(2, 3), hu.sparse_lengths_tensor())
def test_segments_cover_the_rows(segmented, with_lengths, sparse):
    x, ids = segmented
    assert len(ids) == len(x) and not ids[:1].any() and set(np.diff(ids)) <= {0, 1}
    x, lengths = with_lengths
    assert lengths.sum() == len(x) and len(lengths) in (2, 3) and lengths.min() >= 0
    x, indices, lengths = sparse
    assert lengths.sum() == len(indices) and indices.max() < len(x)


@pytest.mark.skipif(len(hu.device_options) > 1, reason="there is a GPU")
def test_gpu_only_tests_skip_without_one():
    with pytest.raises(unittest.SkipTest, match="needs a GPU"):
        given(**hu.gcs_gpu_only)(lambda gc, dc: None)()
