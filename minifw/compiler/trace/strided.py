"""The half of a symbolic array that only moves elements about: reshapes, transposes, slices and broadcasts."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minifw.compiler.ir import layouts
from minifw.compiler.ir.expressions import Expr, Transpose, View, copy_of, is_copy
from minifw.compiler.ir.layouts import Layout, Order, dense_strides
from minifw.compiler.ir.walks import Dims
from minifw.compiler.trace.tape import Tape, Untraceable
from minifw.tensor_types import DType, Shape

_permutation = layouts.remembered(normalize_axis_tuple)


def _unpacked(arguments: tuple[Any, ...]) -> list[int]:
    """NumPy takes a shape as one argument or as several."""
    is_one = len(arguments) == 1 and (type(arguments[0]) in (tuple, list) or np.iterable(arguments[0]))
    return [*map(int, arguments[0] if is_one else arguments)]


def _through_copy(view: View) -> Iterator[View]:
    """The same walk through what its expression copies, if any. So a chain of reshapes ends in one copy at most."""
    if is_copy(view.expr) and not view.offset:
        [source] = view.expr.args
        if dims := layouts.composed(view.dims, source.dims):
            yield source._replace(dims=dims)


class Strided:
    """A shape and strides over an expression. It records a copy only where no strides would do."""

    __slots__ = ("expr", "offset", "shape", "strides", "tape")

    def __init__(self, tape: Tape, expr: Expr, shape: Shape, strides: Shape | None = None, offset: int = 0) -> None:
        self.tape = tape
        self.expr = expr
        self.shape = shape
        self.strides = dense_strides(shape) if strides is None else strides
        self.offset = offset

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def layout(self) -> Layout:
        return self.shape, self.strides

    def __len__(self) -> int:
        return self.shape[0]

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Self:
        strides = [0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True)]
        return type(self)(self.tape, self.expr, tuple(shape), tuple(strides), self.offset + offset)

    def walk(self, order: Order) -> View:
        return View(self.expr, layouts.walk(self.shape, self.strides, order), self.offset)

    def operand(self, order: Order) -> View:
        """A walk that a vector loop can follow."""
        view = self.walk(order)
        if layouts.suits_vectors(view.dims):
            return view
        core = tuple(extent if stride else 1 for extent, stride in zip(self.shape, self.strides, strict=True))
        copy = self.tape.add(Transpose(self.strided(core, self.strides).walk(order)))
        return Strided(self.tape, copy, self.shape, dense_strides(core, order)).walk(order)

    def dense(self, order: Order | None = None) -> Self:
        """The same elements as the whole of an expression, by default in row-major order."""
        order = range(len(self.shape)) if order is None else order
        strides = dense_strides(self.shape, order)
        if strides == self.strides and prod(self.shape) == self.expr.size:
            return self
        view = self.operand(order)
        expr = view.expr if view.is_whole else self.tape.add(copy_of(view))
        return type(self)(self.tape, expr, self.shape, strides)

    def broadcast_to(self, given: Any) -> Self:
        shape = tuple(_unpacked((given,)))
        if shape == self.shape:
            return self
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise Untraceable(f"broadcasting {self.shape} to {shape}")
        return self.strided(shape, (0,) * (len(shape) - self.ndim) + self.strides)

    def transpose(self, *given: Any) -> Self:
        axes = _permutation(tuple(_unpacked(given)), len(self.shape)) if given else range(self.ndim)[::-1]
        shape = tuple([self.shape[axis] for axis in axes])
        return type(self)(self.tape, self.expr, shape, tuple([self.strides[axis] for axis in axes]), self.offset)

    @property
    def T(self) -> Self:
        return self.transpose()

    def reshape(self, *given: Any) -> Self:
        sizes = _unpacked(given)
        if -1 in sizes:
            sizes[sizes.index(-1)] = self.size // -prod(sizes)
        shape = tuple(sizes)
        if shape == self.shape:
            return type(self)(self.tape, self.expr, shape, self.strides, self.offset)
        if prod(shape) != self.size:
            raise Untraceable(f"reshaping {self.shape} to {shape}")
        view = self.walk(range(self.ndim))
        for source in (*_through_copy(view), view):
            if (axes := layouts.regrouped(source.dims, shape)) is not None:
                return self._along(source, axes, shape)
        return self.dense(layouts.order_for_reshape(*self.layout, shape)).reshape(shape)

    def _along(self, source: View, axes: Sequence[Dims], shape: Shape) -> Self:
        """The array whose axes make these walks. It is a copy if one of them turns a corner."""
        if all(len(dims) <= 1 for dims in axes):
            strides = tuple([dims[0][1] if dims else 0 for dims in axes])
            return type(self)(self.tape, source.expr, shape, strides, source.offset)
        order = layouts.order_of_copy(axes)
        extents, strides = zip(*(dim for axis in order for dim in axes[axis]), strict=True)
        copy = Strided(self.tape, source.expr, extents, strides, source.offset).dense()
        return type(self)(self.tape, copy.expr, shape, dense_strides(shape, order))

    def ravel(self) -> Self:
        return self.reshape(-1)

    def __getitem__(self, key: Any) -> Self:
        items = list(key) if isinstance(key, tuple) else [key]
        if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
            raise Untraceable("indexing with an array")
        unnamed_axes = self.ndim - sum(type(item) in (int, slice) for item in items)
        ellipsis = items.index(...) if ... in items else len(items)
        items[ellipsis : ellipsis + 1] = [slice(None)] * unnamed_axes
        axes = zip(self.shape, self.strides, strict=True)
        shape = []
        strides = []
        offset = 0
        for item in items:
            extent, stride = (1, 0) if item is None else next(axes)
            chosen = range(extent)[slice(None) if item is None else item]
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
                offset += stride * chosen.start
            else:
                offset += stride * chosen
        return self.strided(shape, strides, offset)
