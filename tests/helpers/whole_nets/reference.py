"""What one operator may give for given inputs: its definition, run on intervals."""

from functools import partial
from math import prod

import numpy as np

from helpers.whole_nets.intervals import (
    Interval,
    Undecided,
    bilinear,
    is_whole,
    linear,
    magnitudes,
    on_both_ends,
    settled,
)
from minifw.compiler.trace.primitives.accumulating import accumulate
from minifw.compiler.trace.primitives.convolution import (
    convolve,
    convolve_data_gradient,
    convolve_filter_gradient,
    unfold,
)
from minifw.compiler.trace.primitives.indexing import add_at, blend, put, take
from minifw.compiler.trace.primitives.pooling import window_argmax, window_max, window_max_gradient
from minifw.compiler.trace.primitives.primitive import Recorder
from minifw.compiler.trace.primitives.ranking import top_positions
from minifw.compiler.trace.primitives.recurrence import recur
from minifw.compiler.trace.primitives.regions import largest_in_bins, pool_regions, pool_regions_gradient
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.ops.context import NewRows
from minifw.runtime.definitions import Definition
from minifw.runtime.graph import Call, Tensor
from minifw.runtime.inferring import infer_node
from minifw.system.devices import CPU
from minifw.tensor_types import TensorType
from minifw.workspace import Int8Tensor

WINOGRAD_ROUNDINGS = 64
"""Winograd's transforms mix a tile, so each product is rounded as if it were the largest, and magnified."""
SAMPLING_ROUNDINGS = 32
ORDINARY_RANGE = 16
"""In the forward pass, a pixel that exceeds nearly all others by more than this disturbs only its own windows."""


class IntervalModule(Recorder):
    """The `xp` of a definition."""

    def __init__(self, winograd):
        self.winograd = winograd

    def __getattr__(self, name):
        plain = getattr(np, name)
        is_function = callable(plain) and not isinstance(plain, np.ufunc | type)
        return partial(on_both_ends, plain) if is_function else plain

    def asarray(self, x, dtype=None):
        x = x if isinstance(x, Interval) else Interval(x)
        return x if dtype is None else x.astype(dtype)

    def mean(self, x, **keywords):
        return x.mean(**keywords)

    def unique(self, x, **keywords):
        return map(Interval, np.unique(np.asarray(x), **keywords))

    def record_check(self, ok):
        assert ok.all()

    def record_primitive(self, primitive, x, *rest):
        function = partial(primitive, np)
        if primitive is recur:
            return self._recurrence(x, *rest)
        if primitive in (take, unfold, window_max, accumulate) or x.dtype.kind != "f":
            return on_both_ends(function, x, *rest)
        if primitive is blend:
            return blend.definition(self, x, *rest)
        if primitive is put:
            return _put(x, *rest)
        if primitive in (pool_regions, pool_regions_gradient):
            return _sampled(function, x, *rest)
        if primitive in (window_argmax, top_positions, largest_in_bins):
            return Interval(
                function(*(np.asarray(given) if isinstance(given, Interval) else given for given in (x, *rest)))
            )
        if primitive is window_max_gradient:
            dy, window = rest
            return linear(lambda dy: function(np.asarray(x, "f8"), dy, window), dy)
        if primitive in (convolve, convolve_data_gradient, convolve_filter_gradient):
            return self._convolution(primitive, function, x, *rest)
        rest = [np.asarray(given) if isinstance(given, Interval) else given for given in rest]
        return linear(lambda x: function(x, *rest), x)

    def _recurrence(self, step, states, sequences, backwards):
        order = slice(None, None, -1 if backwards else 1)
        count = len(states)
        steps = range(len(sequences[0]))[order]
        history = [states := step(self, states[:count], [x[t] for x in sequences]) for t in steps]
        return [self.stack(rows) for rows in zip(*history[order], strict=True)]

    def _convolution(self, primitive, function, a, b, window, group):
        extra = self._winograd_allowance(primitive, a, b) if self.winograd else 0
        y = bilinear(lambda a, b: function(a, b, window, group), a, b, extra)
        # A kernel may or may not multiply the padding's zeros, which matters to a filter or a dY that is not finite.
        spatial = tuple(range(1, y.ndim - 1))
        if not spatial or np.isfinite(b.low).all():
            return y
        spoilt = np.where(np.isfinite(b.low).all(spatial, keepdims=True), 0, np.nan)
        pixels = np.ones_like(a.low).max(spatial, keepdims=True)
        reached = np.isnan(function(pixels, spoilt, Window(Axis(1, 1, 1) for _ in spatial), group))
        return settled(y.low, y.high, reached)

    def _winograd_allowance(self, primitive, a, b):
        peak = magnitudes(a).max()
        if primitive is convolve:
            if is_whole(a) and is_whole(b) and self.winograd == "chosen":
                return 0
            peak = min(peak, ORDINARY_RANGE * np.quantile(magnitudes(a), 0.99)) or peak
        terms = prod(b.shape[:-1]) if primitive is not convolve else prod(b.shape[1:])
        return WINOGRAD_ROUNDINGS * float(np.finfo(a.dtype).eps) / 2 * terms * peak * magnitudes(b).max()


def _put(table, indices, rows, combiner):
    if combiner == "add":
        targets = np.r_[: len(table), np.asarray(indices)]
        return linear(lambda terms: add_at(np, terms, targets, 0, len(table)), on_both_ends(np.vstack, [table, rows]))
    if combiner == "multiply":
        raise Undecided  # the order of the factors is free
    result = on_both_ends(partial(put, np), table, indices, rows, combiner)
    return settled(result.low, result.high)


def _sampled(function, x, *rest):
    """Weights are products of two rounded factors, and a bin of these nets sums a few dozen terms."""
    rest = [np.asarray(given) if isinstance(given, Interval) else given for given in rest]
    y = function(np.asarray(x), *rest)
    slack = SAMPLING_ROUNDINGS * np.finfo(x.dtype).eps * function(magnitudes(x).astype(x.dtype), *rest)
    return settled(y - slack, y + slack, ~np.isfinite(slack))


def without_quantization(x):
    return x.data if isinstance(x, Int8Tensor) else x


def possible_outputs(op, inputs, key=None, winograd=None):
    """An `Interval` for each output. `key` is a random operator's, and `winograd` is "chosen" or "forced"."""
    call = Call(op, anywhere=True)
    scope = {}
    quantizations = [x.quantization if isinstance(x, Int8Tensor) else None for x in inputs]
    inputs = list(map(without_quantization, inputs))
    for name, x, quantization in zip(op.input, inputs, quantizations, strict=True):
        elements = tuple(x.ravel().tolist()) if name in call.shape_inputs else None
        scope[name] = Tensor(name, TensorType(x.shape, x.dtype, elements, quantization), CPU)
    node = infer_node(call, scope)
    arrays = list(map(Interval, inputs))
    if call.op.traits.random:
        node.key = Tensor("key", TensorType((2,), np.dtype("u4")), CPU)
        arrays.append(np.array(divmod(key, 1 << 32), "u4"))
    xp = IntervalModule(winograd)
    with np.errstate(all="ignore"):
        results = Definition(node)(xp, arrays)
        tables = dict(zip(op.input, inputs, strict=True))
        pairs = zip(op.output, results, strict=True)
        return [_with_rows(tables[name], y) if isinstance(y, NewRows) else xp.asarray(y) for name, y in pairs]


def _with_rows(table, rows):
    updated = Interval(table.copy())
    updated[rows.indices] = rows.values
    return updated
