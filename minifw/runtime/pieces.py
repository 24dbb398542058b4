"""Running a segment that goes by rows in pieces of a few fixed sizes, so that a new number of rows needs no new plan.

The last piece is filled up with copies of the last row. They break no rule that the real rows keep, and their results
are dropped.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from minifw import tuning
from minifw.backends.cpu.memory import array_maker
from minifw.backends.values import Form, Value, Writable, form_of
from minifw.compiler.ir.layouts import dense_strides, memory_order
from minifw.compiler.rounding import round_up
from minifw.ops.errors import OperatorError
from minifw.runtime.bound import BoundSegment, Scope
from minifw.runtime.int8_values import marked_form
from minifw.runtime.random_keys import Draw, Streams
from minifw.runtime.row_work import keeps_rows
from minifw.runtime.segment import Graph, PlanCache, Segment
from minifw.system.devices import CPU

PROBED_COUNTS = (2, 3)


def _with_rows(form: Form, count: int) -> Form:
    """For so many rows, one after another, each laid out as in `form`."""
    shape = (count, *form.type.shape[1:])
    order = [axis for axis in memory_order(form.strides or dense_strides(form.type.shape)) if axis]
    strides = dense_strides(shape, (0, *order))
    plain = form_of(shape, form.type.dtype, CPU, None if strides == dense_strides(shape) else strides)
    return marked_form(plain, form.type.quantization) if form.type.quantization else plain


def _blank(like: Value, count: int) -> Writable:
    form = _with_rows(like.form, count)
    return Writable(array_maker(form, 1)(), form)


def _piece(x: Value, start: int, count: int) -> Writable:
    rows = x.data[start : start + count]
    if len(rows) == count and _with_rows(x.form, len(x.data)).strides == x.form.strides:
        return Writable(rows, _with_rows(x.form, count))
    piece = _blank(x, count)
    piece.data[: len(rows)] = rows
    piece.data[len(rows) :] = rows[-1]
    return piece


def _pieces(count: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The start and the size of each. The sizes are falling multiples of the last."""
    total = round_up(count, sizes[-1])
    start = 0
    for size in sizes:
        while start + size <= total:
            yield start, size
            start += size


class BoundRows:
    def __init__(self, whole: BoundSegment, fixed: Mapping[str, Value], wanted: Sequence[str]) -> None:
        self._whole = whole
        self._segment: Segment = whole.segment
        self._fixed = {name: fixed[name] for name in whole.segment.inputs if name in fixed}
        self._wanted = wanted
        self._counted = whole.segment.counted
        self._shared = [name for name in whole.segment.inputs if name not in fixed and name not in self._counted]
        self._sizes = PlanCache[Sequence[int]](tuning.MAX_SHARED_PLANS)

    def run(self, scope: Scope, streams: Streams, draws: list[Draw]) -> None:
        count, sizes = self._division(scope)
        if not sizes:
            self._whole.run(scope, streams, draws)
            return
        results: Scope = {}
        for start, size in _pieces(count, sizes):
            inner = scope | {name: _piece(scope[name], start, size) for name in self._counted}
            self._whole.run(inner, streams, draws)
            for name in self._wanted:
                y = inner[name]
                if size >= count and type(y) is Writable:
                    results[name] = _piece(y, 0, count)
                    continue
                if not start:
                    results[name] = _blank(y, count)
                np.copyto(results[name].data[start : start + size], y.data[: count - start])
        scope.update(results)

    def _division(self, scope: Scope) -> tuple[int, Sequence[int]]:
        """The number of rows, and the sizes of the pieces. There are none if it runs as a whole."""
        types = [scope[name].form.type for name in self._counted]
        counts = {x.shape[0] if x.shape and x.size and x.dtype.kind in "biuf" else 0 for x in types}
        if len(counts) > 1 or (count := counts.pop()) < 2:  # a lone row may be an axis that only wraps the real count
            return 0, ()
        key: Hashable = (
            *((x.shape[1:], x.dtype) for x in types),
            *((scope[name].form, self._segment.setting_key(name, scope[name])) for name in self._shared),
        )
        if (sizes := self._sizes.get(key)) is None:
            sizes = self._sizes.add(key, partial(self._choose_sizes, scope))
        return count, sizes

    def _graph(self, scope: Scope, count: int) -> Graph:
        segment = self._segment
        inputs = segment.input_tensors([self._fixed.get(name) or scope[name].frozen() for name in segment.inputs])
        for i, x in enumerate(inputs):
            if x.name in self._counted:
                inputs[i] = replace(x, type=replace(x.type, shape=(count, *x.type.shape[1:]), value=None), strides=None)
        return segment.graph(inputs)

    def _choose_sizes(self, scope: Scope) -> Sequence[int]:
        try:
            graphs = [self._graph(scope, count) for count in PROBED_COUNTS]
        except OperatorError:
            return ()
        rows = {tuple(node.outputs[0].type.shape[1:] for node in graph.nodes) for graph in graphs}
        if len(rows) > 1 or not all(keeps_rows(graph.nodes, self._wanted) for graph in graphs):
            return ()
        row_work = sum(node.work for node in graphs[0].nodes) / PROBED_COUNTS[0]
        weight_bytes = sum(x.type.nbytes for x in graphs[0].inputs if x.name not in self._counted)
        enough = max(tuning.PIECE_WORK, tuning.PIECE_WORK_PER_BYTE * weight_bytes)
        least = 1
        while least < tuning.MOST_PADDED_ROWS and least * row_work < enough:
            least *= 2
        return [least * factor for factor in tuning.PIECE_FACTORS]
