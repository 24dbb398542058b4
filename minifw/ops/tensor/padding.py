"""Padding along any axes."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import prod
from typing import Literal

import numpy as np

from minifw.compiler.trace.primitives.indexing import add_at, take
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Backward, Gapped
from minifw.ops.shape_rules import ANYTHING, common_type, distinct_axes, float_type, integers_in, require_shape
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require
from minifw.tensor_types import INT64, STRING, Array, ArrayModule, DType, Shape, TensorType, resized

Mode = Literal["constant", "reflect", "edge", "wrap"]
Widths = Sequence[tuple[int, int]]
"""For each axis, a number of elements at its start and at its end."""


def cropped(x: Array, widths: Widths) -> Array:
    pairs = zip(widths, x.shape, strict=True)
    return x[(*(slice(head, size - tail) for (head, tail), size in pairs), ...)]


def _grown(shape: Shape, widths: Widths, sign: int = 1) -> Shape:
    return tuple(size + sign * sum(width) for size, width in zip(shape, widths, strict=True))


def _padded_runs(widths: Widths) -> Iterator[slice]:
    """Neighbouring axes that have pads, such as an image's, are padded in one pass."""
    for has_pads, run in groupby(range(len(widths)), lambda axis: any(widths[axis])):
        if has_pads:
            axes = list(run)
            yield slice(axes[0], axes[-1] + 1)


def _sources(sides: Shape, widths: Widths, mode: Mode) -> Array:
    """For each element of a padded box, the number of the element that it repeats."""
    return np.pad(np.arange(prod(sides), dtype=INT64).reshape(sides), widths, mode)


def _with_run(x: Array, run: slice, *sizes: int) -> Shape:
    return (*x.shape[: run.start], *sizes, *x.shape[run.stop :])


def padded(xp: ArrayModule, x: Array, widths: Widths, mode: Mode, value: float = 0) -> Array:
    """NumPy's `pad`, in a way that is traced in every mode."""
    if mode == "constant":
        return xp.pad(x, widths, constant_values=value) if any(map(any, widths)) else x
    for run in _padded_runs(widths):
        sources = _sources(x.shape[run], widths[run], mode)
        flat = x.reshape(_with_run(x, run, prod(x.shape[run])))
        x = take(xp, flat, xp.asarray(sources.ravel()), run.start).reshape(_with_run(x, run, *sources.shape))
    return x


def padded_gradient(xp: ArrayModule, dy: Array, widths: Widths, mode: Mode) -> Array:
    """dy without its pads, which are added to the elements that they repeat."""
    if mode == "constant":
        return cropped(dy, widths)
    for run in _padded_runs(widths):
        sides = _grown(dy.shape[run], widths[run], -1)
        sources = xp.asarray(_sources(sides, widths[run], mode).ravel())
        flat = dy.reshape(_with_run(dy, run, len(sources)))
        dy = add_at(xp, flat, sources, run.start, prod(sides)).reshape(_with_run(dy, run, *sides))
    return dy


def _framed(xp: ArrayModule, x: Array, widths: Widths, value: Array) -> Array:
    """x padded with an array's one element, which CuPy's `pad` does not take."""
    for axis, width in enumerate(widths):
        if any(width):
            head, tail = (xp.broadcast_to(value.reshape(()), resized(x.shape, axis, count)) for count in width)
            x = xp.concatenate([head, x, tail], axis)
    return x


class _Pad(Gapped, shape_inputs="pads axes"):
    pads: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()
    value: float = 0.0
    mode: Mode = "constant"

    def widths(self, shape: Shape, pads: Sequence[int] | None, axes: Sequence[int] | None) -> tuple[Widths, Widths]:
        """What is cut off, and what is then added. A crop that is longer than its axis takes from the other pad."""
        pads = list(map(int, self.pads if pads is None else pads))
        chosen = distinct_axes((self.axes or range(len(shape))) if axes is None else axes, len(shape))
        require(len(pads) == 2 * len(chosen), f"it needs two pads for each of the axes {chosen}; got {pads}")
        cuts = [(0, 0)] * len(shape)
        additions = cuts.copy()
        for axis, head, tail in zip(chosen, pads, pads[len(chosen) :], strict=False):
            size = shape[axis]
            require(size + head + tail >= 0, f"pads {head} and {tail} take more than the {size} elements of an axis")
            cuts[axis] = max(-head, 0), max(-tail, 0)
            additions[axis] = max(head, 0), max(tail, 0)
            kept = size - sum(cuts[axis])
            widest = max(additions[axis])
            least = {"reflect": widest + 1}.get(self.mode, 1)
            if self.mode != "constant" and widest and kept < least:
                raise Refusal(f"{self.mode} pads {head} and {tail} need {least} or more elements left; got {kept}")
            if kept < 0:
                cuts[axis] = size, 0
                additions[axis] = size + head + tail, 0
        return cuts, additions

    def padded_type(self, x: TensorType, pads: TensorType | None, axes: TensorType | None) -> TensorType:
        given = [integers_in(port, setting) if setting else None for port, setting in (("pads", pads), ("axes", axes))]
        cuts, additions = self.widths(x.shape, *given)
        return TensorType(_grown(_grown(x.shape, cuts, -1), additions), x.dtype)


def _listed(setting: Array) -> list[int] | None:
    return None if setting is None else setting.ravel().tolist()


class Pad(_Pad, inputs="X pads? value? axes?", outputs="Y"):
    """Pads X along `axes`, by default all. `pads` has all the leading pads, then all the trailing ones.

    By `mode` a pad holds `value`, a reflection, the edge's element, or the other end. Negative pads crop, before
    anything is added. The inputs, which `given` may name, take the place of the arguments.
    """

    def filling(self, dtype: DType) -> Array:
        """The argument `value` as an element of X."""
        if dtype == STRING:
            require(not self.value, f"strings are padded with empty ones, or the input value; got value={self.value}")
            return np.array(b"", STRING)
        with np.errstate(all="ignore"):
            element = np.array(self.value).astype(dtype)
        require(dtype.kind == "f" or element == self.value, f"value={self.value} is not an element of {dtype}")
        return element

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        x, pads, value, axes = self.with_gaps(inputs)
        common_type(ANYTHING, x, value)
        require(value is None or value.size == 1, f"value must have one element; got {value}")
        self.filling(x.dtype)
        return [self.padded_type(x, pads, axes)]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        x, pads, value, axes = self.with_gaps(inputs)
        cuts, additions = self.widths(x.shape, _listed(pads), _listed(axes))
        x = cropped(x, cuts)
        if not x.size or not ctx.outputs[0].size:
            value = xp.asarray(self.filling(x.dtype)) if value is None else value
            return [xp.broadcast_to(value.reshape(()), ctx.outputs[0].shape)]
        if value is not None and self.mode == "constant":
            return [_framed(xp, x, additions, value)]
        return [padded(xp, x, additions, self.mode, self.filling(x.dtype).item())]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("PadGradient", [g.dy(), *g.inputs], [g.dx()])]


class PadGradient(Backward, _Pad, inputs="dY X pads? value? axes?", outputs="dX", shape_inputs="pads axes"):
    """dY without its pads, which are added to the elements that they repeat. X gives only its shape."""

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        dy, x, pads, _, axes = self.with_gaps(inputs)
        require_shape("dY", dy, self.padded_type(x, pads, axes).shape)
        return [TensorType(x.shape, float_type(x, dy))]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        dy, x, pads, _, axes = self.with_gaps(inputs)
        cuts, additions = self.widths(x.shape, _listed(pads), _listed(axes))
        if not cropped(x, cuts).size:
            return [xp.zeros_like(x)]
        return [padded(xp, padded_gradient(xp, dy, additions, self.mode), cuts, "constant")]
