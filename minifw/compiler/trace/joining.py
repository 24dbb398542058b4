"""Arrays that are put together from parts: concatenation and padding."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minifw.compiler.ir.expressions import Assemble, Place
from minifw.compiler.ir.layouts import Order, dense_strides, leading_order, memory_order
from minifw.compiler.ir.walks import merged
from minifw.compiler.trace.symbolic import Symbolic, as_symbolic
from minifw.compiler.trace.tape import Untraceable
from minifw.tensor_types import Shape, resized

Box = tuple[Symbolic, Sequence[int]]
"""A part, and the coordinates of its first corner. Those that are left off the end are 0."""


def _order_of_part(x: Symbolic, whole: Order) -> Order:
    """Its own, if that keeps the innermost axis, so that whatever computes the part can write it in place."""
    own = memory_order(x.strides)
    return own if own[-1] == whole[-1] and x.walk(own).is_whole else whole


def _assemble(shape: Shape, boxes: Sequence[Box]) -> Symbolic:
    tape = boxes[0][0].tape
    boxes = [(x, corner) for x, corner in boxes if x.size]
    order = leading_order([x.layout for x, _ in boxes])
    strides = dense_strides(shape, order)
    places = []
    for x, corner in boxes:
        own = _order_of_part(x, order)
        dims = merged((x.shape[i], strides[i]) for i in own)
        offset = sum(map(mul, corner, strides))
        places.append(tape.labelled(Place(x.operand(own), dims, offset)))
    return Symbolic(tape, tape.add(Assemble(places)), shape, strides)


def concatenate(parts: Sequence[Symbolic], axis: int = 0) -> Symbolic:
    axis = normalize_axis_index(axis, parts[0].ndim)
    dtype = np.result_type(*{x.dtype for x in parts})
    *starts, end = accumulate((x.shape[axis] for x in parts), initial=0)
    boxes = [(x.astype(dtype), [0] * axis + [start]) for x, start in zip(parts, starts, strict=True)]
    return _assemble(resized(parts[0].shape, axis, end), boxes)


def stack(parts: Sequence[Symbolic], axis: int = 0) -> Symbolic:
    axis = normalize_axis_index(axis, parts[0].ndim + 1)
    return concatenate([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis)


def pad(x: Symbolic, widths: Any, mode: str = "constant", constant_values: float = 0) -> Symbolic:
    """Each axis adds a box on either side, which spans the padding of the axes after it."""
    if mode != "constant":
        raise Untraceable(f"padding in the mode {mode}")
    before, after = np.broadcast_to(widths, (x.ndim, 2)).T.tolist()
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    if shape == x.shape:
        return x
    fill = as_symbolic(x.tape, constant_values, x.dtype)
    boxes: list[Box] = [(x, before)]
    for i in range(x.ndim):
        for start, width in ((0, before[i]), (shape[i] - after[i], after[i])):
            boxes.append((fill.broadcast_to((*x.shape[:i], width, *shape[i + 1 :])), [*before[:i], start]))
    return _assemble(shape, boxes)
