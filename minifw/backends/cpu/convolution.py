"""The algorithms for a convolution's three passes: which apply, what each costs, and the kernels that it takes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Literal, NamedTuple

from minifw.backends.cpu.dense import Dense, Scheme, row_count
from minifw.backends.cpu.filter_gradient import DirectFilterGradient, WinogradFilterGradient
from minifw.backends.cpu.jobs import ceil_div
from minifw.backends.cpu.lanes import MAX_LANES, Groups, line_sweeps
from minifw.backends.cpu.packing import Filter, Slab
from minifw.backends.cpu.panels import PackedFilter, Panels
from minifw.backends.cpu.sliding import Sliding
from minifw.backends.cpu.sliding_gradient import SlidingFilterGradient
from minifw.backends.cpu.sweeps import Sweep, sweeps
from minifw.backends.cpu.tile import tile_width
from minifw.backends.cpu.tiles import Tiles, Transform, tiling
from minifw.backends.cpu.tune import TUNE
from minifw.backends.cpu.winograd import POINTS, Winograd
from minifw.codegen import target
from minifw.ops.types import INT8, INT32, UINT8, DType, Shape
from minifw.ops.window import Axis, Window
from minifw.planner.symbolic import Symbolic

BYTES_PER_CYCLE = 6  # at which a core streams weights that are in no cache of its own


class Problem(NamedTuple):
    """One pass. The operands are (x, w), (dy, w) or (x, dy)."""

    kind: Literal["convolve", "convolve_data_gradient", "convolve_filter_gradient"]
    batch: int
    window: Window
    groups: int
    channels: int
    """Of x, in each group."""
    filters: int
    """In each group."""
    dtype: DType
    steady: bool
    """The filter is a weight that can be prepared once."""

    @property
    def backward(self) -> bool:
        return self.kind == "convolve_data_gradient"

    @property
    def sides(self) -> tuple[int, int]:
        """The channels that a group reads and writes, in the forward pass or the data gradient."""
        return (self.filters, self.channels) if self.backward else (self.channels, self.filters)

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of the two operands and the result."""
        x = (self.batch, *self.window.input_shape, self.groups * self.channels)
        y = (self.batch, *self.window.output_shape, self.groups * self.filters)
        w = (self.groups * self.filters, *self.window.kernel, self.channels)
        return (x, w, y) if self.kind == "convolve" else (y, w, x) if self.backward else (x, y, w)

    @property
    def lanes(self) -> int:
        return target.current().lanes(self.dtype)


class Option(NamedTuple):
    algorithm: str
    cycles: float
    """An estimate for one core. It need only order the options."""
    build: Callable[[Symbolic, Symbolic], Symbolic]


def options(p: Problem) -> Iterator[Option]:
    lanes, taps, pixels = p.lanes, p.window.taps, p.batch * prod(p.window.output_shape)
    is_filter, (reads, writes) = p.kind == "convolve_filter_gradient", p.sides
    if p.dtype == INT8:
        yield Option("DIRECT", 0, partial(_quantised, p))
        if p.groups > 1 and max(p.sides) <= MAX_LANES:
            wide = p._replace(dtype=INT32)
            yield Option("DEPTHWISE", reads - 3.5, lambda x, w: _narrow(wide, x.astype(INT32), w.astype(INT32)))
        return
    vectors, weights = ceil_div(writes, lanes), p.groups * reads * writes * p.dtype.itemsize / BYTES_PER_CYCLE
    products = writes * ceil_div(reads * taps, lanes) if is_filter else reads * taps * vectors
    direct = pixels * p.groups * (products * (0.5 if vectors > 1 else 0.58) + 1.5 * taps * ceil_div(reads, lanes) + 4)
    yield Option("DIRECT", _overlapped(direct, weights * taps), partial(_direct_filter if is_filter else _dense, p))
    if p.groups > 1 and max(p.sides) <= MAX_LANES:
        groups = Groups.of(p.groups, reads, writes, p.dtype)
        cycles = pixels * ceil_div(p.groups, groups.per_vector) * groups.lanes / lanes * taps * reads * 0.7
        yield Option("DEPTHWISE", cycles, partial(_narrow_filter if is_filter else _narrow, p))
    if len(p.window) == 2 and p.groups == 1 and not p.backward and (coarse := _coarsened(p)):
        for option in options(coarse):
            if option.algorithm == "WINOGRAD":
                yield option._replace(cycles=option.cycles + pixels * 20, build=partial(_on_blocks, p, coarse, option))
    if (
        len(p.window) != 2
        or p.groups > 1
        or {axis[2:5] for axis in p.window} not in [{(taps, 1, 1)} for taps in (3, 4, 5)]
    ):
        return
    [sweep] = sweeps(p.window, p.backward)
    for f in (Winograd(n + 1 - p.window[0].taps, p.window[0].taps) for n in POINTS):
        if not 2 <= f.outputs <= (4 if is_filter else 5):
            continue
        tiles = row_count(p.batch, sweep, f)
        per_plane = tiles * (max(reads, 4) * vectors * 0.53 + 5 * ceil_div(reads, lanes) + 5 * vectors)
        transformed = f.planes * (per_plane + reads * vectors * 2.5)
        if is_filter:
            yield Option("WINOGRAD", _overlapped(transformed, weights * taps), partial(_winograd_filter, p, f))
            continue
        few = tiles <= TUNE.get("few", 64)
        yield Option(
            "WINOGRAD",
            _overlapped(transformed, weights * (taps if few else f.planes)),
            partial(_dense, p, f=f, late=few),
        )
        if p.steady:
            yield Option("WINOGRAD", _overlapped(f.planes * per_plane, weights * f.planes), partial(_dense, p, f=f))


def _coarsened(p: Problem) -> Problem | None:
    """A convolution of stride s as one of stride 1, whose pixels are blocks of s x s."""
    if any(axis.dilation > 1 or axis.stride == 1 or axis.taps <= 2 * axis.stride or axis.pad < 0 for axis in p.window):
        return None
    axes = []
    for size, outputs, taps, stride, _, pad in p.window:
        axes.append(
            Axis(ceil_div(size, stride), outputs, ceil_div(taps + -pad % stride, stride), 1, 1, ceil_div(pad, stride))
        )
    return p._replace(window=Window(axes), channels=p.channels * prod(axis.stride for axis in p.window))


def _on_blocks(p: Problem, coarse: Problem, option: Option, x: Symbolic, other: Symbolic) -> Symbolic:
    (sy, sx), shifts = (axis.stride for axis in p.window), [-axis.pad % axis.stride for axis in p.window]

    def in_blocks(a: Symbolic, before: Sequence[int], blocks: Shape) -> Symbolic:
        pads = [(b, n * s - b - size) for b, n, s, size in zip(before, blocks, (sy, sx), a.shape[1:3], strict=True)]
        a = a.xp.pad(a, [(0, 0), *pads, (0, 0)]).reshape(len(a), blocks[0], sy, blocks[1], sx, -1)
        return a.transpose(0, 1, 3, 2, 4, 5).dense().reshape(len(a), *blocks, -1)

    x, (ky, kx) = in_blocks(x.dense(), (0, 0), coarse.window.input_shape), coarse.window.kernel
    if p.kind == "convolve":
        return option.build(x, in_blocks(other, shifts, (ky, kx)))
    dw = option.build(x, other).reshape(-1, ky, kx, sy, sx, p.channels).transpose(0, 1, 3, 2, 4, 5).dense()
    rows, columns = (slice(shift, shift + taps) for shift, taps in zip(shifts, p.window.kernel, strict=True))
    return dw.reshape(-1, ky * sy, kx * sx, p.channels)[:, rows, columns]


def _overlapped(arithmetic: float, memory: float) -> float:
    return max(arithmetic, memory) + 0.3 * min(arithmetic, memory)


def _dense(
    p: Problem, x: Symbolic, w: Symbolic, f: Winograd | None = None, late: bool = False, bytewise: bool = False
) -> Symbolic:
    """`late` leaves Winograd's transform of the filter, which makes it larger, to the task that uses it."""
    xp, (reads, writes), taps = x.xp, p.sides, p.window.taps
    parts = sweeps(p.window, p.backward)
    rows = row_count(p.batch, parts[0], f)
    gathered = p.steady or not (late if f else rows <= 128)
    width = tile_width(writes, p.dtype, (TUNE.get("wvl", 2) if late else TUNE["wv"]) if f else 5)
    strides = Filter(taps * p.channels, 1, p.channels) if p.backward else Filter(1, taps * p.channels, p.channels)

    def panels(sweep: Sweep) -> Panels:
        limit = TUNE["wk"] * taps if f else TUNE["dk"] if gathered else TUNE["dkt"]
        slab = Slab.within(limit, sweep.steps, reads, p.lanes)
        if f:
            slab = Slab.within(TUNE.get("wkl", 32) if late else TUNE["wk"], (), reads, p.lanes)._replace(
                steps=sweep.steps, box=p.window.kernel
            )
        elif not sweep.taps:
            slab = Slab(sweep.steps, reads, tuple(step.taps for step in sweep.steps), reads)
        return Panels(slab, strides, p.groups, p.filters * taps * p.channels, writes, width, p.lanes, f)

    packed = PackedFilter(tuple((panels(sweep), sweep.first_tap) for sweep in parts), bool(f) and not late, p.dtype)
    if gathered:
        w = xp.kernel(packed, [w], (max(packed.starts[-1], 1),), p.dtype)
    ready = len(parts) == 1 and parts[0].is_pointwise
    if f and late and writes > 4 * width:  # tasks take a few columns each, and would all transform the same tiles
        ready, block = True, packed.sweeps[0][0].slab.channels
        x = _tiles(
            x, Tiles(Transform(f.input_matrix, f.outputs, reads, block, p.lanes), tiling(f, parts[0].spans)[0], rows)
        )
    kernel = Dense(p.batch, tuple(parts), packed, Scheme(ready, gathered, packed.transformed, bytewise))
    return xp.kernel(kernel, [x, w], p.shapes[2], p.dtype)


def _tiles(x: Symbolic, tiles: Tiles) -> Symbolic:
    return x.xp.kernel(tiles, [x], (tiles.size,), x.dtype)


def _quantised(p: Problem, x: Symbolic, w: Symbolic) -> Symbolic:
    """VNNI multiplies four unsigned by four signed bytes. So x is shifted by 128, and 128 * sum(w) is taken off."""
    xp, wide = x.xp, p._replace(dtype=INT32)
    if not target.current().has_vnni:
        return _dense(wide, x.astype(INT32), w.astype(INT32))

    def in_fours(a: Symbolic) -> Symbolic:
        a = a.dense().reshape(-1, p.channels)
        return xp.pad(a, ((0, 0), (0, -p.channels % 4)))

    y = _dense(
        wide._replace(channels=ceil_div(p.channels, 4)), in_fours(x).astype(UINT8) ^ 128, in_fours(w), bytewise=True
    )
    return y - w.dense().reshape(len(w), -1).sum(1, INT32) * 128


def _narrow(p: Problem, x: Symbolic, w: Symbolic) -> Symbolic:
    w = w.reshape(p.groups, p.filters, p.window.taps, p.channels).transpose(
        (2, 1, 0, 3) if p.backward else (2, 3, 0, 1)
    )
    kernel = Sliding(
        "convolve", p.batch, line_sweeps(p.window, p.backward), Groups.of(p.groups, *p.sides, p.dtype), p.window.taps
    )
    return x.xp.kernel(kernel, [x, w], p.shapes[2], p.dtype)


def _narrow_filter(p: Problem, x: Symbolic, dy: Symbolic) -> Symbolic:
    kernel = SlidingFilterGradient(
        p.batch, line_sweeps(p.window, False)[0], Groups.of(p.groups, p.filters, p.channels, p.dtype)
    )
    dw = x.xp.kernel(kernel, [x, dy], (kernel.cut.parts, p.window.taps, p.filters, p.groups, p.channels), p.dtype).sum(
        0
    )
    return dw.transpose(2, 1, 0, 3).reshape(p.shapes[2])


def _direct_filter(p: Problem, x: Symbolic, dy: Symbolic) -> Symbolic:
    if sweeps(p.window, False)[0].is_pointwise and p.groups == 1 and p.channels < 2 * p.lanes <= p.filters:
        # Vectors run along x's channels. Where dy has many more, the transposed product fills them better.
        return _direct_filter(p._replace(channels=p.filters, filters=p.channels), dy, x).T
    kernel = DirectFilterGradient.of(p.batch, sweeps(p.window, False)[0], p.groups, p.channels, p.filters, p.dtype)
    return x.xp.kernel(kernel, [x, dy], (kernel.cuts[0].parts, *p.shapes[2]), p.dtype).sum(0)


def _winograd_filter(p: Problem, f: Winograd, x: Symbolic, dy: Symbolic) -> Symbolic:
    [sweep] = sweeps(p.window, False)
    count, grids, width = (
        row_count(p.batch, sweep, f),
        tiling(f, sweep.spans),
        tile_width(p.channels, p.dtype, TUNE.get("gv", 4)),
    )
    height = (
        TUNE["gm"]
        if f.planes * p.filters * width * p.dtype.itemsize > target.current().cache_bytes * TUNE.get("gr", 0.6)
        else p.filters
    )
    of_x = Tiles(Transform(f.input_matrix, f.outputs, p.channels, width, p.lanes), grids[0], count)
    of_dy = Tiles(Transform(f.output_matrix, f.outputs, p.filters, height, p.lanes), grids[1], count)
    kernel = WinogradFilterGradient(f, (of_x, of_dy), 2 * dy.size * p.window.taps * p.channels)
    inputs = [
        _tiles(a, side) if shared else a for a, side, shared in zip((x, dy), kernel.sides, kernel.shared, strict=True)
    ]
    return x.xp.kernel(kernel, inputs, (kernel.splits.parts, *p.shapes[2]), p.dtype).sum(0)
