"""The algorithms for a convolution's three passes: which apply, and what each should cost.

An estimate is in the cycles of one core. It need only order the options.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from math import prod

from minifw import tuning
from minifw.backends.autotune import Option
from minifw.backends.cpu.conv.direct import convolve_directly, direct_filter_gradient
from minifw.backends.cpu.conv.frames import Frame
from minifw.backends.cpu.conv.narrow import (
    convolve_bfloat16,
    convolve_pairs,
    convolve_pairs_by_winograd,
    convolve_quads,
    in_lanes,
)
from minifw.backends.cpu.conv.planar import Planar
from minifw.backends.cpu.conv.winograd.blocks import coarsened, on_blocks
from minifw.backends.cpu.conv.winograd.convolution import convolve_by_winograd, slab_channels
from minifw.backends.cpu.conv.winograd.filter_gradient import winograd_filter_gradient
from minifw.backends.cpu.conv.winograd.tiles import tile_count
from minifw.backends.cpu.conv.winograd.transforms import INTEGER_GAIN, POINTS, Winograd
from minifw.backends.cpu.sliding.depthwise import (
    convolve_bytes_depthwise,
    convolve_depthwise,
    depthwise_filter_gradient,
)
from minifw.backends.cpu.sliding.lines import Groups
from minifw.backends.problem import Problem
from minifw.backends.sweeps import sweeps
from minifw.codegen import target
from minifw.codegen.dots import Dot
from minifw.compiler.rounding import ceil_div, round_up
from minifw.compiler.trace.primitives.window import Window
from minifw.compiler.trace.symbolic import Symbolic
from minifw.tensor_types import INT8, INT32

# Larger transforms, and longer sums, would come too near a relative error of 1e-5.
MAX_OUTPUTS = 5
MAX_GRADIENT_OUTPUTS = 4
MAX_TERMS = {4: 8192, 6: 1024, 8: 256}  # added one after another, by the number of Winograd's points


def _lanes(p: Problem) -> int:
    return target.current().lanes(p.dtype)


def _with_weights(p: Problem, arithmetic: float, planes: float) -> float:
    """With the time to stream so many planes of weights, which partly overlaps it."""
    streaming = planes * p.groups * p.channels * p.filters * p.dtype.itemsize / tuning.WEIGHT_BYTES_PER_CYCLE
    return max(arithmetic, streaming) + tuning.UNHIDDEN_SHARE * min(arithmetic, streaming)


def _padding_fits(p: Problem) -> bool:
    """A direct task may copy a whole image with its padding, which huge pads put out of proportion to the tensors."""
    frames = (Frame.of(sweep.stencils, sweep.spans) for sweep in sweeps(p.window, p.backward))
    images = prod(p.window.input_shape) + prod(p.window.output_shape)
    allowed = tuning.PADDED_COPY_RATIO * images + tuning.PADDED_COPY_ELEMENTS // (p.groups * p.sides[0])
    return bool(max(prod(frame.extents) for frame in frames) <= allowed)


def _direct(p: Problem, dot: Dot = Dot.PLAIN) -> Iterator[Option]:
    """`dot` is for a filter's gradient. The other passes count their channels in lanes."""
    reads, writes = p.sides
    taps = p.window.taps
    vectors = ceil_div(writes, _lanes(p))
    build: Callable[[Problem, Symbolic, Symbolic], Symbolic]
    if p.for_filter:  # its vectors run across taps too, and it packs the windows
        build = partial(direct_filter_gradient, dot=dot)
        multiplying = reads * ceil_div(writes * taps, _lanes(p)) * tuning.FILTER_GRADIENT_CYCLES / dot.terms
        per_window = multiplying + tuning.WINDOW_PACK_CYCLES * taps * vectors
    else:
        build = convolve_directly
        terms = reads * taps
        per_window = terms * (vectors * tuning.MULTIPLY_ADD_CYCLES + tuning.BROADCAST_CYCLES) + tuning.WINDOW_CYCLES
    if p.for_filter or _padding_fits(p):
        yield Option("DIRECT", partial(build, p), _with_weights(p, p.pixels * p.groups * per_window, taps))


def _depthwise(p: Problem) -> Iterator[Option]:
    if p.groups == 1 or max(p.sides) > min(tuning.GROUP_LANES, tuning.GROUP_REGISTERS * _lanes(p)):
        return
    groups = Groups.of(p.groups, *p.sides, p.dtype)
    per_register = tuning.NARROW_CYCLES if max(p.sides) <= tuning.NARROW_CHANNELS else tuning.SHUFFLED_CYCLES
    per_term = per_register * (groups.lanes / _lanes(p)) ** 2  # each register of a wider shuffle reads them all
    cycles = p.pixels * groups.vectors * p.window.taps * groups.inputs * per_term
    forward = convolve_bytes_depthwise if p.dtype == INT8 else convolve_depthwise
    yield Option("DEPTHWISE", partial(depthwise_filter_gradient if p.for_filter else forward, p), cycles)


def _transforms(p: Problem) -> Iterator[Winograd]:
    """Those that apply, and are accurate enough."""
    rows, columns = p.window
    if rows.taps != columns.taps or not 3 <= rows.taps <= 7 or max(rows.stride, columns.stride) > 1:
        return
    if p.for_filter and p.groups > 1:
        return
    [sweep] = sweeps(p.window, p.backward)
    if any(axis.dilation > max(outputs, max(POINTS)) for axis, outputs in zip(p.window, sweep.outputs, strict=True)):
        return  # there is a tile for each phase of the dilation, and most would be empty
    depth = max(slab_channels(p, is_late) for is_late in (False, True))
    for points in POINTS:
        f = Winograd(points + 1 - rows.taps, rows.taps)
        most_outputs = MAX_GRADIENT_OUTPUTS if p.for_filter else MAX_OUTPUTS
        if 2 <= f.outputs <= most_outputs and (p.for_filter or depth <= MAX_TERMS[points]):
            yield f


def _transform_cycles(p: Problem) -> float:
    if p.groups == 1:
        return tuning.TRANSFORM_CYCLES
    fills_vectors = all(channels % _lanes(p) == 0 for channels in p.sides)
    return tuning.GROUPED_TRANSFORM_CYCLES if fills_vectors else tuning.RAGGED_TRANSFORM_CYCLES


def _winograd(p: Problem, f: Winograd, fine: Window) -> Iterator[Option]:
    """`fine` is the true window, if the problem's pixels are blocks."""
    reads, writes = p.sides
    terms = f.dot.terms
    vectors = ceil_div(writes, _lanes(p))
    multiplying = max(reads / terms, tuning.LEAST_PLANE_DEPTH) * vectors * tuning.PLANE_MULTIPLY_ADD_CYCLES
    per_tile = multiplying + _transform_cycles(p) * (ceil_div(reads, _lanes(p)) + vectors)
    [sweep] = sweeps(p.window, p.backward)
    tiles = tile_count(p.batch, sweep, f)
    for_tiles = p.groups * f.planes * (tiles * per_tile)
    for_filter = p.groups * f.planes * (reads * vectors * tuning.FILTER_TRANSFORM_CYCLES)
    is_late = p.for_filter or tiles <= tuning.FEW_TILES
    cycles = _with_weights(p, for_tiles + for_filter, p.window.taps if is_late else f.planes / terms)
    if p.for_filter:
        yield Option("WINOGRAD", partial(winograd_filter_gradient, p, f), cycles)
        return
    yield Option("WINOGRAD", partial(convolve_by_winograd, p, f, fine, is_late), cycles)
    if p.steady and is_late:  # a weight's transform may instead be made once
        cycles = _with_weights(p, for_tiles, f.planes / terms)
        yield Option("WINOGRAD", partial(convolve_by_winograd, p, f, fine, False), cycles)


def _winograd_in_pairs(p: Problem, dot: Dot) -> Iterator[Option]:
    """Only the smallest transform: larger ones would overflow int16, and magnify the rounding of bfloat16."""
    smallest = Winograd(2, 3)
    if len(p.window) == 2 and not p.for_filter and p.sides[0] % dot.terms == 0 and smallest in _transforms(p):
        yield from _winograd(p, smallest._replace(dot=dot), p.window)


def _on_bytes(p: Problem) -> Iterator[Option]:
    if target.current().has_vnni and (p.groups == 1 or not p.is_offset):
        for option in _direct(in_lanes(p, Dot.QUADS)):
            yield option._replace(build=partial(convolve_quads, p))
        return
    for option in _direct(in_lanes(p, Dot.PAIRS)):
        yield option._replace(build=partial(convolve_pairs, p))
    largest_product = 255 * (255 if p.is_offset else 128)
    if p.window.taps * p.channels * largest_product * INTEGER_GAIN < 2**31:
        for option in _winograd_in_pairs(p._replace(dtype=INT32), Dot.PAIRS):
            yield option._replace(build=partial(convolve_pairs_by_winograd, option.build))


def _on_bfloat16(p: Problem) -> Iterator[Option]:
    if p.for_filter:
        yield from _direct(p, Dot.BFLOAT16)
        return
    rounding = 0 if p.steady else prod(p.shapes[1]) * tuning.ROUNDING_CYCLES
    for option in _direct(in_lanes(p, Dot.BFLOAT16)):
        yield Option("DIRECT", partial(convolve_bfloat16, p), option.cycles + rounding)
    yield from _winograd_in_pairs(p, Dot.BFLOAT16)


def options(p: Problem) -> Iterator[Option]:
    """For channels-last arrays."""
    yield from _on_bytes(p) if p.dtype == INT8 else _direct(p)
    yield from _depthwise(p)
    if p.may_round:
        yield from _on_bfloat16(p)
    if len(p.window) != 2 or p.dtype == INT8:
        return
    for f in _transforms(p):
        yield from _winograd(p, f, p.window)
    if p.groups == 1 and not p.backward and (coarse := coarsened(p)):
        for option in chain.from_iterable(_winograd(coarse, f, p.window) for f in _transforms(coarse)):
            cycles = option.cycles + p.pixels * tuning.BLOCK_CYCLES
            yield Option("WINOGRAD", partial(on_blocks, p, coarse, option), cycles)


def planar_options(p: Problem) -> Iterator[Option]:
    """For images that come in NCHW and leave in it, with a credit for the changes of layout that the others need."""
    if p.forward and len(p.window) == 2 and (kernel := Planar(p)).applies:
        x, _, y = p.shapes
        turned = sum(
            prod(shape[:-1]) * round_up(shape[-1], tuning.LEAST_TURNED_CHANNELS) for shape in (x, y) if shape[-1] > 1
        )
        yield Option("PLANAR", kernel.of, kernel.cycles - tuning.LAYOUT_CYCLES * turned)
