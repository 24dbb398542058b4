"""Winograd's convolution F(m, r): m x m outputs of an r x r filter from n x n products, where n = m + r - 1.

Y = At [(G g Gt) * (Bt d B)] A. The rows of A and G evaluate a polynomial at n points, and Bt interpolates.
The same trilinear form gives the filter's gradient: dg = Gt [(A dY At) * (Bt d B)] G.

There is a plane for each pair of points, with the horizontal point as the major index.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import repeat
from typing import NamedTuple

import numpy as np

from minifw.backends.cpu.matmul.task import Planes
from minifw.backends.epilogue import Epilogue
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop, pieces, unravel, when
from minifw.codegen.dots import Dot, paired
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Bool, Int, Register, Size, at_least, at_most, multiply_add, within
from minifw.compiler.ir.sink import Arrays
from minifw.compiler.rounding import round_up

# Besides 0 and infinity, each of these with both signs. They keep the entries of all three matrices near 1.
POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
_FILTER_GAIN = 2
INTEGER_GAIN = _FILTER_GAIN**2

Matrix = tuple[tuple[float, ...], ...]
"""n rows: for 0, for the pairs of points, and for infinity. The second of a pair negates every other entry."""


class Winograd(NamedTuple):
    outputs: int
    taps: int
    dot: Dot = Dot.PLAIN
    """Of its products. With int16 pairs it is exact: G is doubled, so that the result is `INTEGER_GAIN` too large."""

    def __str__(self) -> str:
        return f"F({self.outputs}x{self.outputs}, {self.taps}x{self.taps})"

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def planes(self) -> int:
        return self.points**2

    @property
    def saving(self) -> float:
        return (self.outputs * self.taps) ** 2 / self.planes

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
    a, g = (np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]) for size in (f.outputs, f.taps))
    g[:-1] /= np.prod(points[:, None] - others, axis=1)[:, None]
    g *= _FILTER_GAIN if f.dot is Dot.PAIRS else 1
    bt = [*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]]
    a_, g_, bt_ = (tuple(map(tuple, np.asarray(matrix).tolist())) for matrix in (a, g, bt))
    return a_, g_, bt_


def _scaled_sum(terms: Sequence[tuple[float, Register]]) -> tuple[float, Register]:
    """The sum of products as a factor and a value, so that each further term is one multiply-add."""
    (factor, total), *rest = sorted(((c, x) for c, x in terms if c), key=lambda term: term[0] != 1)
    for c, x in rest:
        total = _add(total, c / factor, x)
    return factor, total


def _add(total: Register, c: float, x: Register) -> Register:
    return total + x if c == 1 else total - x if c == -1 else multiply_add(x, c, total)


def _sum(terms: Sequence[tuple[float, Register]]) -> Register:
    factor, total = _scaled_sum(terms)
    return total if factor == 1 else total * factor


def _to_points(matrix: Matrix, xs: Sequence[Register]) -> list[Register]:
    """matrix @ xs. A pair of points shares its even and odd sums."""
    results = []
    for row in matrix[1:-1:2]:
        even, odd = (list(zip(row, xs, strict=True))[start::2] for start in (0, 1))
        base = _sum(even)
        factor, other = _scaled_sum(odd)
        results += [_add(base, factor, other), _add(base, -factor, other)]
    first, last = (_sum(list(zip(row, xs, strict=True))) for row in (matrix[0], matrix[-1]))
    return [first, *results, last]


def _from_points(matrix: Matrix, xs: Sequence[Register]) -> list[Register]:
    """matrix.T @ xs. A pair of points enters as its sum or its difference."""
    pairs = [(matrix[i], (xs[i] + xs[i + 1], xs[i] - xs[i + 1])) for i in range(1, len(xs) - 1, 2)]
    return [
        _sum([(matrix[0][k], xs[0]), (matrix[-1][k], xs[-1]), *((row[k], both[k % 2]) for row, both in pairs)])
        for k in range(len(matrix[0]))
    ]


def _to_planes(matrix: Matrix, square: Iterable[Sequence[Register]]) -> Iterator[Register]:
    """Taking the square row by row and giving it column by column keeps few values alive."""
    for column in zip(*(_to_points(matrix, row) for row in square), strict=True):
        yield from _to_points(matrix, column)


def _from_planes(matrix: Matrix, at: Iterator[Pointer], lanes: int) -> Iterator[list[Register]]:
    """The rows of the square."""
    columns = [_from_points(matrix, [next(at).load(lanes) for _ in matrix]) for _ in matrix]
    return (_from_points(matrix, row) for row in zip(*columns, strict=True))


Corner = tuple[Int, Int, Int]
"""The image, row and column of a tile's first pixel."""


class Box(NamedTuple):
    """Some rows of pixels, counted through the batch, from the column `left` up to `right`."""

    rows: Sequence[Size]
    left: Size
    right: Size


class Grid(NamedTuple):
    """A batch of images under tiles, the first of which starts `top` and `left` before the image."""

    height: Size
    width: Size
    top: Size
    left: Size
    rows: Size
    columns: Size
    dilations: Sequence[Int] | None
    """A dilated convolution is a plain one on each of several interleaved images, whose tiles take turns."""

    def corner(self, number: Int, step: int) -> Corner:
        image, i, j = unravel(number, (0, self.rows, self.columns))
        dy, dx = self.dilations or (1, 1)
        return image, i // dy * (step * dy) + i % dy - self.top, j // dx * (step * dx) + j % dx - self.left

    def pixel(self, corner: Corner, a: Int, b: Int) -> tuple[Int, Int, Bool]:
        """For row `a` and column `b` of a tile: the first pixel of that row, its distance from it, and if it exists."""
        image, y, x = corner
        dy, dx = self.dilations or (1, 1)
        start = (image * self.height + y) * self.width + x + a * dy * self.width
        return start, b * dx, within(y + a * dy, self.height) & within(x + b * dx, self.width)

    def tile(self, number: Int, step: int, size: int) -> list[list[tuple[Int, Int, Bool]]]:
        corner = self.corner(number, step)
        return [[self.pixel(corner, a, b) for b in range(size)] for a in range(size)]

    def box(self, number: Int, step: int, size: int) -> Box:
        """Around a tile, cut to its image. A tile that lies in the padding gets the nearest pixels."""
        image, y, x = self.corner(number, step)
        dy, dx = self.dilations or (1, 1)
        rows = [image * self.height + at_most(at_least(y + a * dy, 0), self.height - 1) for a in range(size)]
        left, right = (at_most(at_least(x + b * dx, 0), self.width - 1) for b in (0, size - 1))
        return Box(rows, left, right + 1)


@kernel
def transform_tiles(
    matrix: Matrix,
    step: int,
    width: int,
    dot: Dot,
    *,
    x: Pointer,
    pitch: Int,
    grid: Grid,
    tiles: Sequence[Int],
    to: Planes,
) -> None:
    """`width` channels of a range of tiles, to (plane, tile, lane) with rows of whole vectors."""
    processor = builder().target
    lanes = processor.vector_bytes // x.dtype.itemsize
    row_lanes = round_up(width // dot.terms, processor.lanes(to.at.dtype))
    size = len(matrix[0])
    first, stop = tiles
    for number in loop(stop, first):
        pixels = grid.tile(number, step, size)
        for c, count in pieces(width, lanes):
            # The next tile's new pixels lie too far apart for the processor to guess.
            for start, b, _ in (pixel for row in pixels for pixel in row[-step:]):
                (x + c + start * pitch + (b + step) * pitch).prefetch(1)
            source = x + c
            square = (
                [(source + i * pitch + b * pitch).load(lanes, count, exists) for i, b, exists in row] for row in pixels
            )
            planes = to.walk((number - first) * row_lanes + c // dot.terms)
            for value, at in zip(_to_planes(matrix, square), planes, strict=False):
                at.store(value if dot is Dot.PLAIN else dot.narrowed(value).view(at.dtype))


@kernel
def transform_filter(f: Winograd, depth: int, pitch: int, plane: int, *, w: Pointer, to: Pointer) -> None:
    """From (taps, depth, pitch) to (planes, lanes of the depth, pitch), where `pitch` is whole vectors."""
    lanes = builder().target.lanes(w.dtype)
    taps = range(f.taps)

    def transformed(at: Pointer) -> Iterator[Register]:
        square = ([(at + (i * f.taps + j) * depth * pitch).load(lanes) for j in taps] for i in taps)
        return _to_planes(f.filter_matrix, square)

    for k in loop(depth * pitch // f.dot.terms, step=lanes):
        if f.dot is Dot.PLAIN:
            values = transformed(w + k)
        else:
            first = w + (k + k // pitch * pitch)
            even, odd = (map(f.dot.narrowed, transformed(at)) for at in (first, first + pitch))
            values = map(paired, even, odd, repeat(to.dtype))
        for value, at in zip(values, Planes(to, plane).walk(k), strict=False):
            at.store(value)


class Outputs(NamedTuple):
    arrays: Arrays
    span: Sequence[Int]
    """A range of tiles, or of filters."""
    column: Int


class Redone(NamedTuple):
    """Which of a range of tiles were computed directly, and their outputs as (tile, pixel, column)."""

    marks: Pointer
    outputs: Pointer


@kernel
def finish_tiles(
    f: Winograd, epilogue: Epilogue, width: int, *, sums: Planes, redone: Redone | None, grid: Grid, to: Outputs
) -> None:
    """From (plane, tile, column) to the outputs of a range of tiles."""
    lanes = builder().target.lanes(sums.at.dtype)
    arrays, (first, stop), column = to
    pitch = round_up(width, lanes)
    for number in loop(stop, first):
        pixels = grid.tile(number, f.outputs, f.outputs)
        for j, count in pieces(width, lanes):
            square = _from_planes(f.output_matrix, sums.walk((number - first) * pitch + j), lanes)
            for a, (row, values) in enumerate(zip(pixels, square, strict=True)):
                epilogue.prefetch(arrays, [start + b + f.outputs for start, b, _ in row], column + j)
                ys = [Variable(y) for y in values]
                if redone:
                    with when((redone.marks + (number - first)).load()):
                        for b, y in enumerate(ys):
                            pixel = ((number - first) * f.outputs + a) * f.outputs + b
                            y.value = (redone.outputs + pixel * pitch + j).load(lanes)
                results = [(start + b, y.value, exists) for (start, b, exists), y in zip(row, ys, strict=True)]
                epilogue.apply(arrays, results, column + j, lanes, count)


def filter_gradients(f: Winograd, sums: Planes, lanes: int) -> list[Register]:
    """From one vector of each plane to one for each tap."""
    return [dw for row in _from_planes(f.filter_matrix, sums.walk(0), lanes) for dw in row]
