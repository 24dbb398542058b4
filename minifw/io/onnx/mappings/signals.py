"""The short-time Fourier transform, as the frames of a signal times a table of cosines and sines."""

from math import tau

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import imports
from minifw.proto.tensors import data_type_of
from minifw.refusals import require
from minifw.tensor_types import INT64


def _integer(g: NetBuilder, x: Symbol) -> Symbol:
    return g.op("Cast", g.op("Reshape", x, shape=[]), to="int64")


@imports("STFT")
def _import_stft(
    g: NetBuilder,
    x: Symbol,
    step: Symbol,
    window: Symbol | None = None,
    length: Symbol | None = None,
    *,
    onesided: int = 1,
) -> Symbol:
    """Of a real signal, which is (batch, time) or (batch, time, 1)."""
    require(window or length, "it needs a window or a frame's length")
    zero, one, two = (g.constant(n, INT64) for n in range(3))
    signal = g.op("Squeeze", x, dims=[2]) if x.ndim == 3 else x
    size = _integer(g, length or g.op("Size", window or x))
    samples = g.op("Range", size)
    spare = g.op("Sub", _integer(g, g.op("Shape", x, axes=[1])), size)
    starts = g.op("Range", zero, g.op("Add", spare, one), _integer(g, step))
    frames = g.op("Gather", signal, g.op("Add", g.op("ExpandDims", starts, dims=[1]), samples), axis=1)
    frames = g.op("Mul", frames, window) if window else frames
    bins = g.op("Range", g.op("Add", g.op("Div", size, two), one)) if onesided else samples
    phases = g.op("Mod", g.op("Mul", g.op("ExpandDims", samples, dims=[1]), bins), size)
    turns = g.op("Div", *(g.op("Cast", each, to=data_type_of(x.dtype), from_type="int64") for each in (phases, size)))
    angles = g.op("Mul", turns, g.constant(-tau, x.dtype))
    is_half_turn = g.op("EQ", g.op("Mul", phases, two), size)  # whose sine would show the rounding of pi
    sines = g.op("Where", is_half_turn, g.constant(0, x.dtype), g.op("Sin", angles), broadcast=1)
    parts = [g.op("BatchMatMul", frames, table, broadcast=1) for table in (g.op("Cos", angles), sines)]
    return g.op("Concat", *parts, axis=-1, add_axis=1)
