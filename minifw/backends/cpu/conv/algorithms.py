"""The algorithms for a convolution's three passes: which apply, what each costs, and the kernels that it takes."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from minifw.backends.autotune import Option
from minifw.backends.cpu.conv.direct import Dense
from minifw.backends.cpu.conv.frames import Frame
from minifw.backends.cpu.conv.packing import Filter, Slab
from minifw.backends.cpu.conv.planar import Planar
from minifw.backends.cpu.conv.winograd.guard import Guard, Rule
from minifw.backends.cpu.conv.winograd.marking import Weights, as_it_lies, gains, widest_range
from minifw.backends.cpu.conv.winograd.redo import Coarsening
from minifw.backends.cpu.conv.winograd.tiles import Tiles, Transform, tile_count, tiling
from minifw.backends.cpu.conv.winograd.transforms import POINTS, Winograd
from minifw.backends.cpu.matmul.blocking import Scheme
from minifw.backends.cpu.matmul.panels import PackedFilter, Panels
from minifw.backends.cpu.matmul.register_tile import tile_width
from minifw.backends.cpu.matmul.transposed import DirectFilterGradient, WinogradFilterGradient
from minifw.backends.cpu.sliding.filter_gradient import SlidingFilterGradient
from minifw.backends.cpu.sliding.joining import Sliding
from minifw.backends.cpu.sliding.lines import MAX_LANES, Groups, line_sweeps
from minifw.backends.problem import Problem
from minifw.backends.sweeps import Sweep, sweeps
from minifw.codegen import target
from minifw.compiler.rounding import ceil_div, round_up
from minifw.compiler.trace import joining
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import INT8, INT32, UINT8, Shape

BYTES_PER_CYCLE = 6  # at which a core streams weights that are in no cache of its own
TRANSPOSE_CYCLES = 16  # for each vector, with its trip through the shared cache
FEW_ROWS = 128  # that one or two tasks take, so that they may as well gather the filter themselves
FEW_TILES = 64
MAX_TERMS = {4: 8192, 6: 1024, 8: 256}  # added one after another, by Winograd's points, for a relative error of 1e-5
SMALL_COPY = 1 << 22  # elements


def _lanes(p: Problem) -> int:
    return target.current().lanes(p.dtype)


def _cycles(p: Problem, arithmetic: float, planes: int) -> float:
    """With the time to stream so many planes of weights, which partly overlaps it."""
    memory = planes * p.groups * p.channels * p.filters * p.dtype.itemsize / BYTES_PER_CYCLE
    return max(arithmetic, memory) + 0.3 * min(arithmetic, memory)


def _padding_fits(p: Problem) -> bool:
    """A direct task may copy a whole image with its padding, which huge pads put out of proportion to the tensors."""
    frames = (Frame.of(sweep.steps, sweep.spans) for sweep in sweeps(p.window, p.backward))
    images = prod(p.window.input_shape) + prod(p.window.output_shape)
    return bool(max(prod(frame.extents) for frame in frames) <= 16 * images + SMALL_COPY // (p.groups * p.sides[0]))


def options(p: Problem) -> Iterator[Option]:
    reads, writes = p.sides
    taps = p.window.taps
    quantised = p.dtype == INT8
    if p.for_filter:  # its vectors run across taps too, and it packs the windows
        per_pixel = reads * ceil_div(writes * taps, _lanes(p)) * 0.55 + 2 * taps * ceil_div(writes, _lanes(p))
    else:
        per_pixel = (ceil_div(reads, 4) if quantised else reads) * taps * (ceil_div(writes, _lanes(p)) * 0.5 + 0.08) + 4
    direct = _quantised if quantised else _direct_filter if p.for_filter else _dense
    if p.for_filter or _padding_fits(p):
        yield Option("DIRECT", partial(direct, p), _cycles(p, p.pixels * p.groups * per_pixel, taps))
    if p.groups > 1 and max(p.sides) <= MAX_LANES:
        groups = Groups.of(p.groups, reads, writes, p.dtype)
        # Shuffles that leave a quarter of a vector are slower, and wider ones than a register are several.
        rate = (0.6 if max(p.sides) <= 4 else 0.8) * (groups.lanes / _lanes(p)) ** 2
        yield Option("DEPTHWISE", partial(_narrow, p), p.pixels * groups.vectors * taps * reads * rate)
    if len(p.window) == 2 and not quantised:
        yield from _winograd_options(p, p.window)
        if p.groups == 1 and not p.backward and (coarse := _coarsened(p)):
            for option in _winograd_options(coarse, p.window):
                yield Option("WINOGRAD", partial(_on_blocks, p, coarse, option), option.cycles + p.pixels * 20)


def planar_options(p: Problem) -> Iterator[Option]:
    """For images that come in NCHW and leave in it, with a credit for the changes of layout that the others need."""
    if p.forward and len(p.window) == 2 and (kernel := Planar(p)).applies:
        turned = sum(prod(shape[:-1]) * round_up(shape[-1], 4) for shape in p.shapes[::2] if shape[-1] > 1)
        yield Option("PLANAR", partial(_planar, kernel), kernel.cycles - TRANSPOSE_CYCLES * turned / _lanes(p))


def _planar(kernel: Planar, x: Symbolic, w: Symbolic) -> Symbolic:
    batch, *sizes, filters = kernel.p.shapes[2]
    y = call_kernel(kernel, [a.transpose(0, 3, 1, 2) for a in (x, w)], (batch, filters, *sizes), x.dtype)
    return y.transpose(0, 2, 3, 1)


def _winograd_options(p: Problem, fine: Window) -> Iterator[Option]:
    """`fine` is the true window, if the problem's pixels are blocks."""
    reads, writes = p.sides
    rows, columns = p.window
    taps = p.window.taps
    if rows.taps != columns.taps or not 3 <= rows.taps <= 7 or max(rows.stride, columns.stride) > 1:
        return
    if p.for_filter and p.groups > 1:
        return
    vectors = ceil_div(writes, _lanes(p))
    [sweep] = sweeps(p.window, p.backward)
    if any(axis.dilation > max(outputs, 8) for axis, outputs in zip(p.window, sweep.outputs, strict=True)):
        return  # there is a tile for each phase of the dilation, and most would be empty
    for f in (Winograd(points + 1 - rows.taps, rows.taps) for points in POINTS):
        if not 2 <= f.outputs <= (4 if p.for_filter else 5):  # larger ones come too near a relative error of 1e-5
            continue
        if not p.for_filter and max(_panels(p, sweep, f, flag).depth for flag in (False, True)) > MAX_TERMS[f.points]:
            continue
        tiles = tile_count(p.batch, sweep, f)
        per_tile = max(reads, 4) * vectors * 0.53 + (
            5 if p.groups == 1 else 12 if (reads % _lanes(p) or writes % _lanes(p)) else 7
        ) * (ceil_div(reads, _lanes(p)) + vectors)
        ready, transform = (p.groups * f.planes * n for n in (tiles * per_tile, reads * vectors * 2.5))
        late = p.for_filter or tiles <= FEW_TILES
        build = partial(_winograd_filter, p, f) if p.for_filter else partial(_winograd, p, f, fine, late)
        yield Option("WINOGRAD", build, _cycles(p, ready + transform, taps if late else f.planes))
        if p.steady and late:
            yield Option("WINOGRAD", partial(_winograd, p, f, fine, False), _cycles(p, ready, f.planes))


def _coarsened(p: Problem) -> Problem | None:
    """A convolution of stride s as one of stride 1, whose pixels are blocks of s x s."""
    if any(axis.dilation > 1 or axis.stride == 1 or axis.taps <= 2 * axis.stride or axis.pad < 0 for axis in p.window):
        return None
    window = Window(
        Axis(ceil_div(size, s), outputs, ceil_div(taps + -pad % s, s), 1, 1, ceil_div(pad, s))
        for size, outputs, taps, s, _, pad in p.window
    )
    return p._replace(window=window, channels=p.channels * prod(axis.stride for axis in p.window))


def _on_blocks(p: Problem, coarse: Problem, option: Option, x: Symbolic, other: Symbolic) -> Symbolic:
    sy, sx = (axis.stride for axis in p.window)
    shifts = [-axis.pad % axis.stride for axis in p.window]

    def in_blocks(a: Symbolic, before: Sequence[int], blocks: Shape) -> Symbolic:
        pads = [(b, n * s - b - size) for b, n, s, size in zip(before, blocks, (sy, sx), a.shape[1:3], strict=True)]
        a = joining.pad(a, [(0, 0), *pads, (0, 0)]).reshape(len(a), blocks[0], sy, blocks[1], sx, -1)
        return a.transpose(0, 1, 3, 2, 4, 5).dense().reshape(len(a), *blocks, -1)

    x = in_blocks(x.dense(), (0, 0), coarse.window.input_shape)
    ky, kx = coarse.window.kernel
    if not p.for_filter:
        return option.build(x, in_blocks(other, shifts, (ky, kx)))
    dw = option.build(x, other).reshape(-1, ky, kx, sy, sx, p.channels).transpose(0, 1, 3, 2, 4, 5).dense()
    rows, columns = (slice(shift, shift + taps) for shift, taps in zip(shifts, p.window.kernel, strict=True))
    return dw.reshape(-1, ky * sy, kx * sx, p.channels)[:, rows, columns]


def _panels(p: Problem, sweep: Sweep, f: Winograd | None, late: bool) -> Panels:
    """A panel that its own task prepares is small, so that it stays in the cache."""
    reads, writes = p.sides
    filter_size = p.window.taps * p.channels
    strides = Filter(filter_size, 1, p.channels) if p.backward else Filter(1, filter_size, p.channels)
    slab = Slab.within(256 if late else 1024, sweep.steps, reads, _lanes(p))
    if f or not sweep.taps:
        channels = Slab.within(32 if late else 64, (), reads, _lanes(p)).channels if f else reads
        slab = Slab(sweep.steps, reads, tuple(step.taps for step in sweep.steps), channels)
    width = tile_width(writes, p.dtype, (2 if late else 4) if f else 5)
    return Panels(slab, strides, p.groups, p.filters * filter_size, writes, width, _lanes(p), f)


def _packed(p: Problem, w: Symbolic, packed: PackedFilter) -> Symbolic:
    return call_kernel(packed, [w], (max(packed.starts[-1], 1),), p.dtype)


def _dense(p: Problem, x: Symbolic, w: Symbolic, bytewise: bool = False) -> Symbolic:
    parts = sweeps(p.window, p.backward)
    gathered = p.steady or p.batch * prod(parts[0].outputs) > FEW_ROWS
    panels = tuple((_panels(p, sweep, None, not gathered), sweep.first_tap) for sweep in parts)
    packed = PackedFilter(panels, False, p.dtype)
    pointwise = len(parts) == 1 and parts[0].is_pointwise
    kernel = Dense(p.batch, tuple(parts), packed, Scheme(pointwise, gathered, False, bytewise))
    return call_kernel(kernel, [x, _packed(p, w, packed) if gathered else w], p.shapes[2], p.dtype)


def _winograd(p: Problem, f: Winograd, fine: Window, late: bool, x: Symbolic, w: Symbolic) -> Symbolic:
    """`late` leaves the transform of the filter, which makes it larger, to the task that uses it."""
    [sweep] = sweeps(p.window, p.backward)
    gathered = p.steady or not late
    panels = _panels(p, sweep, f, late)
    packed = PackedFilter(((panels, sweep.first_tap),), not late, p.dtype)
    limit = None if p.is_gradient else widest_range(f, panels.depth, p.groups)
    guard = Guard(Rule(f, limit, tuple(map(Coarsening.of, fine))), Weights.of(p, w))
    inputs = [x, _packed(p, w, packed) if gathered else w, gains(p, w), as_it_lies(w)]
    if ready := late and panels.blocks > 4:  # tasks take a few columns each, and would all transform the same tiles
        transform = Transform(f.input_matrix, f.outputs, panels.pixel, panels.depth, _lanes(p))
        inputs.append(Tiles(transform, tiling(f, sweep.steps, sweep.spans)[0], tile_count(p.batch, sweep, f)).of(x))
    kernel = Dense(p.batch, (sweep,), packed, Scheme(ready, gathered, packed.transformed), guard)
    return call_kernel(kernel, inputs, p.shapes[2], p.dtype)


def _quantised(p: Problem, x: Symbolic, w: Symbolic) -> Symbolic:
    """VNNI multiplies four unsigned by four signed bytes. So x is shifted by 128, and 128 * sum(w) is taken off."""
    wide = p._replace(dtype=INT32)
    if not target.current().has_vnni:
        return _dense(wide, x.astype(INT32), w.astype(INT32))
    x4, w4 = (joining.pad(a.dense().reshape(-1, p.channels), ((0, 0), (0, -p.channels % 4))) for a in (x, w))
    y = _dense(wide._replace(channels=ceil_div(p.channels, 4)), x4.astype(UINT8) ^ 128, w4, bytewise=True)
    return y - w.dense().reshape(len(w), -1).sum(1, INT32) * 128


def _narrow(p: Problem, x: Symbolic, other: Symbolic) -> Symbolic:
    dtype = INT32 if p.dtype == INT8 else p.dtype
    taps = p.window.taps
    parts = line_sweeps(p.window, p.backward)
    groups = Groups.of(p.groups, *p.sides, dtype)
    if p.for_filter:
        kernel = SlidingFilterGradient(p.batch, parts[0], groups)
        dw = call_kernel(kernel, [x, other], (kernel.cut.parts, taps, p.filters, p.groups, p.channels), dtype).sum(0)
        return dw.transpose(2, 1, 0, 3).reshape(p.shapes[2])
    w = other.reshape(p.groups, p.filters, taps, p.channels).transpose((2, 1, 0, 3) if p.backward else (2, 3, 0, 1))
    operands = [x.astype(dtype), w.astype(dtype)]
    return call_kernel(Sliding("convolve", p.batch, parts, groups, taps), operands, p.shapes[2], dtype)


def _direct_filter(p: Problem, x: Symbolic, dy: Symbolic) -> Symbolic:
    [sweep] = sweeps(p.window, False)
    if sweep.is_pointwise and p.groups == 1 and p.channels < 2 * _lanes(p) <= p.filters:
        # Vectors run along x's channels. Where dy has many more, the transposed product fills them better.
        return _direct_filter(p._replace(channels=p.filters, filters=p.channels), dy, x).transpose()
    kernel = DirectFilterGradient.of(p.batch, sweep, p.groups, p.channels, p.filters, p.dtype)
    return call_kernel(kernel, [x, dy], (kernel.cuts[0].parts, *p.shapes[2]), p.dtype).sum(0)


def _winograd_filter(p: Problem, f: Winograd, x: Symbolic, dy: Symbolic) -> Symbolic:
    [sweep] = sweeps(p.window, False)
    width = tile_width(p.channels, p.dtype, 4)
    count = tile_count(p.batch, sweep, f)
    over_x, over_y = tiling(f, sweep.steps, sweep.spans)
    all_fit = f.planes * p.filters * width * p.dtype.itemsize <= 0.6 * target.current().cache_bytes
    of_x = Tiles(Transform(f.input_matrix, f.outputs, p.channels, width, _lanes(p)), over_x, count)
    of_dy = Tiles(
        Transform(f.output_matrix, f.outputs, p.filters, p.filters if all_fit else 2 * _lanes(p), _lanes(p)),
        over_y,
        count,
    )
    kernel = WinogradFilterGradient(f, (of_x, of_dy), 2 * dy.size * p.window.taps * p.channels)
    transforms = [side.of(a) for a, side, shared in zip((x, dy), kernel.sides, kernel.shared, strict=True) if shared]
    return call_kernel(kernel, [x, dy, *transforms], (kernel.splits.parts, *p.shapes[2]), p.dtype).sum(0)
