"""Winograd's convolution F(m, r): m x m outputs of an r x r filter from n x n products, where n = m + r - 1.

Y = At [(G g Gt) * (Bt d B)] A. The rows of A and G evaluate a polynomial at n points, and Bt interpolates.
The same trilinear form gives the filter's gradient: dg = Gt [(A dY At) * (Bt d B)] G.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from minifw.backends.cpu.epilogue import Arrays, Tail
from minifw.backends.cpu.tune import TUNE
from minifw.codegen.builder import builder
from minifw.codegen.control import loop, pieces, unravel
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Bool, Int, Value, within

# Besides 0 and infinity, each of these with both signs. They keep the entries of all three matrices near 1.
POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}

Matrix = tuple[tuple[float, ...], ...]
"""n rows: for 0, for the pairs of points, and for infinity. The second of a pair negates every other entry."""


class Winograd(NamedTuple):
    outputs: int
    taps: int

    def __str__(self) -> str:
        return f"F({self.outputs}x{self.outputs}, {self.taps}x{self.taps})"

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def planes(self) -> int:
        return self.points**2

    @property
    def output_matrix(self) -> Matrix:
        return matrices(self)[0]

    @property
    def filter_matrix(self) -> Matrix:
        return matrices(self)[1]

    @property
    def input_matrix(self) -> Matrix:
        return matrices(self)[2]


@cache
def matrices(f: Winograd) -> tuple[Matrix, Matrix, Matrix]:
    """A, G and Bt. The rows of Bt are the monic Lagrange polynomials, whose denominators go to G."""
    points = np.array([0, *(sign * p for p in POINTS[f.points] for sign in (1, -1))])
    others = [np.delete(points, i) for i in range(len(points))]
    a, g = (np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]) for size in f)
    g[:-1] /= np.prod(points[:, None] - others, axis=1)[:, None]
    bt = [*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]]
    a_, g_, bt_ = (tuple(map(tuple, np.asarray(matrix).tolist())) for matrix in (a, g, bt))
    return a_, g_, bt_


def _scaled_sum(terms: Sequence[tuple[float, Value]]) -> tuple[float, Value]:
    """The sum of products as a factor and a value, so that each further term is one multiply-add."""
    (factor, total), *rest = sorted(((c, x) for c, x in terms if c), key=lambda term: term[0] != 1)
    for c, x in rest:
        total = _add(total, c / factor, x)
    return factor, total


def _add(total: Value, c: float, x: Value) -> Value:
    return total + x if c == 1 else total - x if c == -1 else total + x * c


def _sum(terms: Sequence[tuple[float, Value]]) -> Value:
    factor, total = _scaled_sum(terms)
    return total if factor == 1 else total * factor


def _to_points(matrix: Matrix, xs: Sequence[Value]) -> list[Value]:
    """matrix @ xs. A pair of points shares its even and odd sums."""
    results = []
    for row in matrix[1:-1:2]:
        even, odd = (list(zip(row, xs, strict=True))[start::2] for start in (0, 1))
        base, (factor, other) = _sum(even), _scaled_sum(odd)
        results += [_add(base, factor, other), _add(base, -factor, other)]
    first, last = (_sum(list(zip(row, xs, strict=True))) for row in (matrix[0], matrix[-1]))
    return [first, *results, last]


def _from_points(matrix: Matrix, xs: Sequence[Value]) -> list[Value]:
    """matrix.T @ xs. A pair of points enters as its sum or its difference."""
    pairs = [(matrix[i], (xs[i] + xs[i + 1], xs[i] - xs[i + 1])) for i in range(1, len(xs) - 1, 2)]
    return [
        _sum([(matrix[0][k], xs[0]), (matrix[-1][k], xs[-1]), *((row[k], both[k % 2]) for row, both in pairs)])
        for k in range(len(matrix[0]))
    ]


def _both_axes(
    transform: Callable[[Matrix, Sequence[Value]], list[Value]],
    matrix: Matrix,
    size: int,
    load: Callable[[int, int], Value],
    store: Callable[[int, Sequence[Value]], None],
) -> None:
    """Load a square row by row, and hand over the result column by column, which keeps few values alive."""
    rows = [transform(matrix, [load(i, j) for j in range(size)]) for i in range(size)]
    for j, column in enumerate(zip(*rows, strict=True)):
        store(j, transform(matrix, column))


class Image(NamedTuple):
    """A batch of images under a grid of tiles, whose first starts `top` and `left` before the image."""

    height: Int
    width: Int
    top: Int
    left: Int
    rows: Int
    columns: Int

    def tile(self, number: Int, step: int, size: int) -> tuple[Int, Callable[[int, int], Bool]]:
        """The pixel at a tile's corner, and which of its pixels exist."""
        image, i, j = unravel(number, (0, self.rows, self.columns))
        y, x = i * step - self.top, j * step - self.left
        down, across = (
            [within(start + k, end) for k in range(size)] for start, end in ((y, self.height), (x, self.width))
        )
        return (image * self.height + y) * self.width + x, lambda a, b: down[a] & across[b]


@kernel
def transform_tiles(
    matrix: Matrix,
    step: int,
    channels: int,
    *,
    x: Pointer,
    pitch: Int,
    image: Image,
    first: Int,
    stop: Int,
    to: Pointer,
    plane: Int,
) -> None:
    """Some channels of the tiles `first` to `stop`, to (plane, tile, channel) with rows of whole vectors."""
    lanes, size = builder().target.lanes(x.dtype), len(matrix[0])
    to_pitch = -(-channels // lanes) * lanes
    for number in loop(stop, first):
        corner, exists = image.tile(number, step, size)
        for c, count in pieces(channels, lanes):
            source, out = x + corner * pitch + c, to + (number - first) * to_pitch + c

            def load(i: int, j: int) -> Value:
                if TUNE.get("px") and j >= size - step:
                    (source + i * (image.width * pitch) + (j + step) * pitch).prefetch(TUNE["px"])
                return (source + i * (image.width * pitch) + j * pitch).load(lanes, count, exists(i, j))  # noqa: B023

            _both_axes(_to_points, matrix, size, load, _planes_writer(out, plane))


def _planes_writer(to: Pointer, plane: Int) -> Callable[[int, Sequence[Value]], None]:
    at = [to]

    def store(_: int, column: Sequence[Value]) -> None:
        for x in column:
            at[0].store(x)
            if TUNE.get("pw"):
                (at[0] + 16 * TUNE["pw"]).prefetch(1)
            at[0] += plane

    return store


@kernel
def transform_filter(f: Winograd, size: int, plane: int, *, w: Pointer, to: Pointer) -> None:
    """From (taps, size) to (planes, size), where `size` is whole vectors."""
    lanes = builder().target.lanes(w.dtype)
    for k in loop(size, step=lanes):
        source = w + k
        _both_axes(
            _to_points,
            f.filter_matrix,
            f.taps,
            lambda i, j: (source + (i * f.taps + j) * size).load(lanes),
            _planes_writer(to + k, plane),
        )


def _finish(
    matrix: Matrix,
    tail: Tail,
    arrays: Arrays,
    sums: Pointer,
    plane: Int,
    column: Int,
    count: int,
    place: Callable[[int, int], tuple[Int, Bool]],
) -> None:
    lanes, points = builder().target.lanes(sums.dtype), len(matrix)

    def store(j: int, values: Sequence[Value]) -> None:
        places = [place(j, i) for i in range(len(values))]
        tail.apply(
            arrays, [(row, x, exists) for (row, exists), x in zip(places, values, strict=True)], column, lanes, count
        )

    at = [sums]

    def load(*_: int) -> Value:
        x, at[0] = at[0].load(lanes), at[0] + plane
        return x

    # The planes were written column by column, so reading them in order transposes the square back.
    _both_axes(_from_points, matrix, points, load, store)


@kernel
def finish_tiles(
    f: Winograd,
    tail: Tail,
    width: int,
    *,
    sums: Pointer,
    plane: Int,
    image: Image,
    first: Int,
    stop: Int,
    arrays: Arrays,
    column: Int,
) -> None:
    """From (plane, tile, column) to the outputs of the tiles `first` to `stop`."""
    lanes = builder().target.lanes(sums.dtype)
    for number in loop(stop, first):
        corner, exists = image.tile(number, f.outputs, f.outputs)
        for j, count in pieces(width, lanes):
            source = sums + (number - first) * (-(-width // lanes) * lanes) + j
            _finish(
                f.output_matrix,
                tail,
                arrays,
                source,
                plane,
                column + j,
                count,
                lambda a, b: (corner + a * image.width + b, exists(a, b)),
            )


@kernel
def finish_filter(
    f: Winograd,
    tail: Tail,
    width: int,
    *,
    sums: Pointer,
    plane: Int,
    first: Int,
    stop: Int,
    arrays: Arrays,
    column: Int,
) -> None:
    """From (plane, filter, channel) to the gradients of the filters `first` to `stop`, whose rows are their taps."""
    lanes = builder().target.lanes(sums.dtype)
    for m in loop(stop, first):
        for j, count in pieces(width, lanes):
            source = sums + (m - first) * (-(-width // lanes) * lanes) + j
            _finish(
                f.filter_matrix,
                tail,
                arrays,
                source,
                plane,
                column + j,
                count,
                lambda a, b: ((m * f.taps + a) * f.taps + b, True),
            )
