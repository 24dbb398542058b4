"""Each pass alone, on expressions that no net and no back end stands behind."""

from itertools import combinations
from random import Random
from types import SimpleNamespace

import pytest
from helpers.tracing import Layer, given, layer, softmax, stages_of, tracer, work_of

from minifw import tuning
from minifw.codegen.kernel import ARENA_SLOT, Buffer
from minifw.compiler.passes.addresses import assign_addresses
from minifw.compiler.passes.arena import place_buffers
from minifw.compiler.passes.caching import Caching
from minifw.compiler.passes.lodging import lodge_buffers
from minifw.compiler.passes.phases import join_phases
from minifw.compiler.passes.recompute import recompute
from minifw.compiler.passes.slicing import slice_batches
from minifw.compiler.trace.symbolic import call_kernel


@pytest.fixture
def xp():
    return tracer()


# Fusion


def test_what_follows_from_a_kernel_is_its_epilogue(xp):
    y = xp.maximum(layer("conv", given(xp, 6, 8)) + given(xp, 8), 0)
    [stage] = stages_of(y, total := y.sum(0))
    assert work_of(stage) == ["conv", "add", "at_least", "reduce add"]
    assert stage.stores == [y.expr, total.expr]


def test_a_result_that_is_read_at_other_positions_ends_its_stage(xp):
    stages = stages_of(softmax(xp, given(xp, 4, 8)))
    assert list(map(work_of, stages)) == [["reduce maximum"], ["subtract", "exp", "reduce add"], ["divide"]]


def test_a_shared_subexpression_counts_once(xp):
    """Counted once for each way to it, the first term would stand for 2**20."""
    y = given(xp, 64)
    for _ in range(20):
        y = xp.tanh(y) + y
    [stage] = stages_of(y)
    assert stage.stores == [y.expr]


def requantised(xp, x):
    x = xp.tanh(x)
    return xp.where(x > 0, x, 0).astype("u1")


def test_a_kernel_stores_the_bytes_that_a_later_epilogue_reads(xp):
    x = given(xp, 6, 8)
    shortcut = requantised(xp, layer("shortcut", x))
    first, _ = stages_of(layer("main", x) + shortcut.astype("f"))
    assert first.stores == [shortcut.expr]


def test_bytes_are_stored_in_place_of_the_numbers_that_they_stand_for(xp):
    coded = requantised(xp, layer("conv", given(xp, 6, 8)))
    real = coded.astype("f") * 0.5
    first, _ = stages_of(real * (total := real.sum(0)))
    assert first.stores == [coded.expr, total.expr]


def test_a_long_chain_is_cut(xp):
    y = given(xp, 64)
    for _ in range(2 * tuning.MAX_FUSED_TERMS):
        y = xp.tanh(y)
    assert sum(len(stage.stores) for stage in stages_of(y)) == 2


# Recomputing


def training_step(xp, layers_between, elements):
    """The backward pass reads a Relu's result, and then its input."""
    before = layer("first", given(xp, elements // 8, 8))
    y = after = xp.maximum(before, 0)
    for i in range(layers_between):
        y = layer(f"between {i}", y)
    gradient = call_kernel(Layer("gradient", len(y), 8), [y, after], y.shape, y.dtype)
    return layer("last", gradient) * before


@pytest.mark.parametrize(
    ("layers_between", "elements", "times"),
    [
        (tuning.STALE_KERNELS + 1, tuning.RECOMPUTED_ELEMENTS, 2),
        (tuning.STALE_KERNELS - 1, tuning.RECOMPUTED_ELEMENTS, 1),
        (tuning.STALE_KERNELS + 1, tuning.RECOMPUTED_ELEMENTS // 2, 1),
    ],
)
def test_a_large_activation_that_has_left_the_cache_is_computed_again(xp, layers_between, elements, times):
    y = training_step(xp, layers_between, elements)
    fused = stages_of(y)
    assert sum(work_of(stage).count("at_least") for stage in recompute(fused, {y.expr})) == times
    assert sum(work_of(stage).count("at_least") for stage in fused) == 1


# Phases

CACHING = Caching(1 << 19, threads=2, sums_at_once=lambda axes: True)


def test_loops_over_the_same_rows_become_phases(xp):
    y = softmax(xp, given(xp, 4, 8))
    loops = stages_of(y)
    [stage] = join_phases(loops, {y.expr}, CACHING)
    assert (stage.phases.stages, stage.phases.rows) == (loops, 4)
    assert stage.stores == [y.expr]
    assert join_phases(loops, {y.expr}, CACHING._replace(sums_at_once=lambda axes: False)) == loops


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.max(axis=1),  # each row reads the maxima of all rows
        lambda x: x - x.max(axis=1, keepdims=True)[::-1],
        lambda x: x - x.max(axis=0),
    ],
)
def test_a_loop_that_needs_other_rows_is_no_phase(xp, function):
    y = function(given(xp, 8, 8)).dense()
    loops = stages_of(y)
    assert join_phases(loops, {y.expr}, CACHING) == loops


# Slicing


def two_layers(xp):
    """Each reads and writes 8 images of 4 KB."""
    return layer("second", xp.maximum(layer("first", given(xp, 8, 128, 8)), 0))


def test_a_batch_that_overflows_the_cache_goes_through_the_layers_in_slices(xp):
    y = two_layers(xp)
    first, second = stages_of(y)
    sliced = slice_batches([first, second], {y.expr}, cache_bytes=2 * 4096 * 2 // tuning.SLICE_CACHES)
    assert [(stage.slice_of, stage.part.number) for stage in sliced] == [
        (whole, number) for number in range(4) for whole in (first, second)
    ]
    assert sliced[0].part.inner == set(first.stores)


def test_a_batch_stays_whole_if_it_fits_or_all_is_kept_or_a_sum_mixes_its_images(xp):
    y = two_layers(xp)
    stages = stages_of(y)
    assert slice_batches(stages, {y.expr}, cache_bytes=1 << 20) == stages
    assert slice_batches(stages, {expr for stage in stages for expr in stage.stores}, cache_bytes=1024) == stages
    total = y.sum((0, 1))
    stages = stages_of(total)
    assert slice_batches(stages, {total.expr}, cache_bytes=1024) == stages


# Addresses and the arena


def test_inputs_and_outputs_get_slots_and_the_parts_of_a_concatenation_are_written_into_it(xp):
    a, b = given(xp, 2, 3), given(xp, 1, 3)
    y = xp.concatenate([-a, xp.tanh(b)])
    stages, data = assign_addresses(stages_of(y), [a.expr, b.expr], [y.expr])
    places = [[(x.buffer.slot - ARENA_SLOT, x.offset) for x in (*s.sink.operands, *s.sink.stores)] for s in stages]
    assert (places, data) == ([[(1, 0), (3, 0)], [(2, 0), (3, 6)]], [])


def test_a_chain_of_layers_needs_the_memory_of_two(xp):
    y = x = given(xp, 512, 8)
    for i in range(10):
        y = layer(f"layer {i}", y)
    stages, _ = assign_addresses(stages_of(y), [x.expr], [y.expr])
    assert place_buffers([[stage] for stage in stages]) == 2 * (x.expr.nbytes + tuning.ARENA_GAP_BYTES)


def test_an_output_holds_only_arrays_that_are_dead_when_it_is_written(xp):
    x = given(xp, tuning.LEASED_BYTES // 32, 8)
    first = layer("first", x)
    second = layer("second", first)
    third = layer("third", second)
    early = call_kernel(Layer("early", len(x), 8), [third, second], x.shape, x.dtype)
    late = call_kernel(Layer("late", len(x), 8), [early, first], x.shape, x.dtype)
    stages, _ = assign_addresses(stages_of(early, late), [x.expr], [early.expr, late.expr])
    lodge_buffers([[stage] for stage in stages], {ARENA_SLOT + 2, ARENA_SLOT + 3})
    assert [stage.sink.target.buffer.slot - ARENA_SLOT for stage in stages] == [0, 3, 0, 2, 3]


def test_a_gap_that_is_too_small_to_use_is_not_left():
    """In the order of time, the middle array would lie above the first, and the last above both."""
    mega = 1 << 20
    first, middle, last = (Buffer(size * mega, ARENA_SLOT) for size in (4, 1, 5))
    steps = [([], [first]), ([first], [middle]), ([middle], [last]), ([last], [])]
    waves = [[SimpleNamespace(buffers_read=read, buffers_written=written, in_place=())] for read, written in steps]
    assert place_buffers(waves) == 6 * mega + 2 * tuning.ARENA_GAP_BYTES


@pytest.mark.parametrize("wasted_bytes", [0, 1 << 30])
@pytest.mark.parametrize("seed", range(20))
def test_arrays_that_live_together_never_overlap(xp, seed, wasted_bytes, monkeypatch):
    monkeypatch.setattr(tuning, "WASTED_ARENA_BYTES", wasted_bytes)
    random = Random(seed)
    arrays = [x := given(xp, 64, 8)]
    for i in range(30):
        source = random.choice(arrays)
        arrays.append(layer(f"layer {i}", source[: random.randint(1, len(source))]))
    y = xp.concatenate(random.sample(arrays[1:], 5))
    stages, _ = assign_addresses(stages_of(y), [x.expr], [y.expr])
    size = place_buffers([[stage] for stage in stages])
    uses = {}
    for i, stage in enumerate(stages):
        for buffer in (*stage.buffers_read, *stage.buffers_written):
            if buffer.slot == ARENA_SLOT:
                uses.setdefault(buffer, []).append(i)
    assert uses and all(0 <= buffer.start <= size - buffer.nbytes for buffer in uses)
    for a, b in combinations(uses, 2):
        if uses[a][0] <= uses[b][-1] and uses[b][0] <= uses[a][-1]:
            assert a.start + a.nbytes <= b.start or b.start + b.nbytes <= a.start
