"""Hypothesis strategies for tensors. `hypothesis_test_util` offers them all."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.typing import DTypeLike

__all__ = [
    "arrays",
    "dims",
    "elements_of_type",
    "floats",
    "lengths",
    "lengths_tensor",
    "segment_ids",
    "segmented_tensor",
    "sparse_lengths_tensor",
    "sparse_segmented_tensor",
    "tensor",
    "tensor1d",
    "tensors",
    "tensors1d",
    "to_float32",
]

Strategy = st.SearchStrategy[Any]


def to_float32(x: float) -> float:
    return float(np.float32(x))


def floats(min_value: float | None = None, max_value: float | None = None, **kwargs: Any) -> Strategy:
    """Floats of 32 bits unless `width` says otherwise, between bounds that are rounded to that width."""
    kind = np.dtype(f"f{kwargs.setdefault('width', 32) // 8}").type
    low, high = (None if bound is None else float(kind(bound)) for bound in (min_value, max_value))
    return st.floats(low, high, **kwargs)


def dims(min_value: int = 1, max_value: int = 5) -> Strategy:
    return st.integers(min_value, max_value)


def elements_of_type(dtype: DTypeLike = np.float32, filter_: Callable[[Any], object] | None = None) -> Strategy:
    """Floats in [-1, 1], integers that are not negative, or booleans."""
    kind = np.dtype(dtype)
    if kind.kind == "f":
        elements = floats(-1, 1, width=8 * kind.itemsize)
    elif kind.kind in "iu":
        elements = st.integers(0, int(np.iinfo(kind.name).max))
    elif kind.kind == "b":
        elements = st.booleans()
    else:
        raise ValueError(f"there are no default elements of type {kind}; give `elements`")
    return elements.filter(filter_) if filter_ else elements


def arrays(
    dims: Sequence[int] | int, dtype: DTypeLike = np.float32, elements: Strategy | None = None, unique: bool = False
) -> Strategy:
    elements = elements_of_type(dtype) if elements is None else elements
    shape = (dims,) if isinstance(dims, int) else tuple(dims)
    return hnp.arrays(np.dtype(dtype), shape, elements=elements.map(np.dtype(dtype).type), unique=unique)


def _shapes(min_dim: int, max_dim: int, **sizes: int) -> Strategy:
    return st.lists(dims(**sizes), min_size=min_dim, max_size=max_dim)


def tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: DTypeLike = np.float32,
    elements: Strategy | None = None,
    unique: bool = False,
    **sizes: int,
) -> Strategy:
    """An array whose rank is from `min_dim` to `max_dim`, and whose sizes are from `min_value` to `max_value`."""
    return _shapes(min_dim, max_dim, **sizes).flatmap(lambda shape: arrays(shape, dtype, elements, unique))


def tensors(
    n: int,
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: DTypeLike = np.float32,
    elements: Strategy | None = None,
    **sizes: int,
) -> Strategy:
    """A list of `n` arrays of one shape."""
    return _shapes(min_dim, max_dim, **sizes).flatmap(
        lambda shape: st.lists(arrays(shape, dtype, elements), min_size=n, max_size=n)
    )


def tensor1d(
    min_len: int = 1, max_len: int = 64, dtype: DTypeLike = np.float32, elements: Strategy | None = None
) -> Strategy:
    return tensor(1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def tensors1d(
    n: int, min_len: int = 1, max_len: int = 64, dtype: DTypeLike = np.float32, elements: Strategy | None = None
) -> Strategy:
    return tensors(n, 1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def segment_ids(size: int, is_sorted: bool) -> Strategy:
    """A segment for each of `size` rows. Sorted ones start at 0 and skip none."""
    if not is_sorted:
        return arrays(size, np.int32, st.integers(0, 2 * size))
    return arrays(size, np.int32, st.integers(0, 1)).map(lambda steps: np.cumsum(steps, dtype=np.int32) - steps[:1])


def lengths(size: int, min_segments: int | None = None, max_segments: int | None = None, **_: Any) -> Strategy:
    """The lengths of segments that add up to `size` rows."""
    fewest = max(min_segments or 0, 1)
    most = max(size, fewest) if max_segments is None else max_segments
    cuts = st.lists(st.integers(0, size), min_size=fewest - 1, max_size=most - 1)
    return cuts.map(lambda points: np.diff([0, *sorted(points), size]).astype(np.int32))


def segmented_tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: DTypeLike = np.float32,
    is_sorted: bool = True,
    elements: Strategy | None = None,
    segment_generator: Callable[..., Strategy] = segment_ids,
    allow_empty: bool = False,
    **sizes: int,
) -> Strategy:
    """An array, which with `allow_empty` may have no rows, and the segments of its rows."""
    data = tensor(min_dim, max_dim, dtype, elements, False, **sizes)
    if allow_empty:
        data |= data.map(lambda x: x[:0])
    return data.flatmap(lambda x: st.tuples(st.just(x), segment_generator(len(x), is_sorted=is_sorted)))


def lengths_tensor(min_segments: int | None = None, max_segments: int | None = None, **kwargs: Any) -> Strategy:
    generator = partial(lengths, min_segments=min_segments, max_segments=max_segments)
    return segmented_tensor(segment_generator=generator, **kwargs)


def sparse_segmented_tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: DTypeLike = np.float32,
    is_sorted: bool = True,
    elements: Strategy | None = None,
    allow_empty: bool = False,
    segment_generator: Callable[..., Strategy] = segment_ids,
    itype: DTypeLike = np.int64,
    **sizes: int,
) -> Strategy:
    """An array, indices of its rows, and the segments of those indices."""

    def with_indices(x: Any, count: int) -> Strategy:
        indices = arrays(count, itype, st.integers(0, len(x) - 1))
        return st.tuples(st.just(x), indices, segment_generator(count, is_sorted=is_sorted))

    data = tensor(min_dim, max_dim, dtype, elements, False, **sizes)
    return st.tuples(data, st.integers(0 if allow_empty else 1, 10)).flatmap(lambda drawn: with_indices(*drawn))


def sparse_lengths_tensor(**kwargs: Any) -> Strategy:
    return sparse_segmented_tensor(segment_generator=lengths, **kwargs)
