"""The first seeds of the random nets of every operator. `tests/fuzz_nets.py` runs any others."""

from unittest import mock

import numpy as np
import pytest
from helpers.whole_nets.checks import Fault, Trial, check
from helpers.whole_nets.intervals import Interval
from helpers.whole_nets.models import KINDS, build, place_of

from minifw.backends.cpu.loops import fused
from minifw.compiler.passes import pipeline
from minifw.compiler.trace.symbolic import elementwise
from minifw.compiler.trace.tracer import Tracer
from minifw.ops.schema import REGISTRY
from minifw.workspace.explaining import explain

SEEDS = range(3 * len(KINDS))
"""Each operator is featured twice with its gradient, and once without."""
NOT_GENERATED = {"If", "While", "Do", "CreateScope", "Declare"}
"""They stand for Branch and Loop before anything runs. The programs of `tests/fuzz.py control` have them."""


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if place_of(seed) != "gpu"])
def test_on_the_cpu(seed):
    check(seed)


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if place_of(seed) == "gpu"])
def test_on_a_gpu(seed, cuda):
    check(seed)


def test_the_nets_have_every_operator(tmp_path):
    """Some gradient operators come only with an argument that is drawn, so they may take more seeds."""
    missing = {name for name, operator in REGISTRY.items() if operator.__module__.startswith("minifw.")}
    for seed in range(4 * len(SEEDS)):
        missing.difference_update(op.type for op in build(seed, str(tmp_path)).net.Proto().op)
        if missing <= NOT_GENERATED:
            break
    assert missing == NOT_GENERATED


def large_seeds(first):
    return [seed for seed in range(first, 5000, 100) if place_of(seed) != "gpu"]


def stages_of(seed, folder):
    trial = Trial(seed, str(folder))
    ws = trial.new_workspace()
    trial.feed(ws, trial.rounds[0])
    return explain(ws, trial.b.net, created=True)


def test_large_nets_reach_winograd_and_slices(tmp_path):
    assert any(stage.algorithm == "WINOGRAD" for stage in stages_of(10, tmp_path))
    assert any("slices" in stage.detail for stage in stages_of(186, tmp_path))


def test_large_nets_reach_recomputation(tmp_path):
    def work(seed):
        return sum(stage.work for stage in stages_of(seed, tmp_path))

    def recomputes(seed):
        with mock.patch.object(pipeline, "recompute", lambda stages, *_: stages):
            without = work(seed)
        return work(seed) > without

    assert any(map(recomputes, large_seeds(35)))


def test_large_nets_reach_sums_that_tasks_share(tmp_path, monkeypatch):
    is_shared = []

    def part_terms(axes, original=fused._part_terms):
        terms = original(axes)
        is_shared.append(terms < axes.extent)
        return terms

    monkeypatch.setattr(fused, "_part_terms", part_terms)
    for seed in large_seeds(60)[:10]:
        stages_of(seed, tmp_path)
    assert any(is_shared)


def spoil_tanh(monkeypatch, factor):
    def tanh(xp, x):
        return elementwise(xp.tape, "tanh", x) * factor

    monkeypatch.setattr(Tracer, "tanh", tanh, raising=False)


@pytest.fixture
def tanh_trial(tmp_path):
    trials = (Trial(seed, str(tmp_path)) for seed in range(KINDS.index("Tanh"), 10_000, len(KINDS)))
    return next(trial for trial in trials if trial.b.dtype == "f4" and not trial.b.on_gpu)


def test_a_kernel_that_is_off_in_the_sixth_digit_is_found(tanh_trial, monkeypatch):
    spoil_tanh(monkeypatch, 1 + 2e-6)
    with pytest.raises(Fault, match="definition of Tanh"):
        tanh_trial.witness()


def test_a_plan_that_is_off_in_the_last_bit_is_found(tanh_trial, monkeypatch):
    history = tanh_trial.witness()
    spoil_tanh(monkeypatch, 1 + 2.0**-23)
    with pytest.raises(Fault, match="bits"):
        tanh_trial.check_created(history)


def point(*elements):
    return Interval(np.float32(elements))


@pytest.mark.parametrize(
    ("compute", "possible", "impossible"),
    [
        (lambda: point(1) + 2.0**-24, [1], [1 + 2.0**-23, np.nan]),
        (lambda: point(4097) * 4097 - 4097.0**2 // 2 * 2, [0, 1], [-1, 3]),  # rounded, or in a multiply-add
        (lambda: point(1, 2**24, -(2**24)).sum(), [0, 1], [20]),
        (lambda: point(1, 2, 3).sum(), [6], [6 + 2.0**-21]),
        (lambda: point(3e38, 3e38, -3e38).sum(), [3e38, np.inf], []),
        (lambda: point(np.inf, 1).sum(), [np.inf], [3e38, np.nan]),
        (lambda: point(np.inf) * 0, [np.nan], [0, np.inf]),
        (lambda: np.exp(point(1)), [2.7182817], [2.71828, 2.718285]),
    ],
)
def test_intervals_hold_what_rounding_allows_and_no_more(compute, possible, impossible):
    with np.errstate(all="ignore"):
        interval = compute()
    assert interval.holds(np.float32(possible)).all()
    assert not interval.holds(np.float32(impossible)).any()
