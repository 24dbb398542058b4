"""What a definition is given besides its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from minifw.compiler.trace.primitives.primitive import Primitive, Recorder
from minifw.ops.random_streams import RandomStreams
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal
from minifw.tensor_types import FLOAT32, INT64, UINT32, Array, ArrayModule, Shape, TensorType

NetRunner = Callable[[int, Sequence[Array], object], list[Array]]


class Opaque:
    """The base of objects that a blob holds as they are, such as a mutex or a database reader."""


class NewRows(NamedTuple):
    """What a definition that `updates_rows` gives for a table: distinct indices, and a row for each."""

    indices: Array
    values: Array


class Blobs(Protocol):
    """The workspace, as an operator with side effects sees it."""

    random_streams: RandomStreams
    root_folder: str
    """Where relative paths start."""

    def names(self) -> list[str]: ...
    def has_value(self, name: str) -> bool: ...
    def fetch(self, name: str) -> Any: ...
    def feed(self, name: str, value: Any, device_option: Any = None) -> None: ...


@dataclass(slots=True)
class Context:
    xp: ArrayModule
    definition: OperatorDef
    outputs: Sequence[TensorType] = ()
    """What the shape rule inferred. Empty for an operator that has none."""
    key: Array = None
    """For a random operator, two uint32 that differ from run to run."""
    inputs: Sequence[TensorType] = field(default=(), kw_only=True)
    """What the shape rule was given."""
    seeds: tuple[int, int] = field(default=(0, 0), kw_only=True)
    """In place of `key` for a random operator with side effects: a number for this run, and that of the next."""
    blobs: Blobs | None = None
    """Given to operators with side effects only."""
    backend_call: Callable[..., Array] | None = None
    run_net: NetRunner = field(init=False)
    """For an operator with `subnets`: from the number of one, its external inputs and a key, to its outputs.

    Unless the key is None, the net's random numbers follow from it alone.
    """

    def on_host(self, x: Array) -> tuple[ArrayModule, Array]:
        """An input whose port is on the `host`, with the module to compute with it there."""
        if isinstance(self.xp, Recorder):
            return self.xp, x
        return np, np.array(x.tolist(), x.dtype)

    def call(self, primitive: Primitive[...], *args: Any) -> Array:
        """Call a primitive. In an operator that runs alone, this lets the back end use a kernel for it."""
        return self.backend_call(primitive, *args) if self.backend_call else primitive(self.xp, *args)

    def random_bits(self, shape: Shape, draw: int = 0) -> Array:
        """Uniform uint32, as a hash of (key, draw, position), so that a replay sees the same numbers."""
        position = self.xp.arange(prod(shape), dtype=UINT32).reshape(shape or (1,))
        salted = self.key[1:] + np.uint32(draw * 0x9E3779B9 % 2**32)
        return _scramble(_scramble(position + self.key[:1]) ^ salted).reshape(shape)

    def insist(self, ok: Array, explain: Callable[[], str]) -> None:
        """Refuse data unless all of `ok` is true. Compiled code does not stop here: its run is refused once it ends."""
        if isinstance(self.xp, Recorder):
            self.xp.record_check(ok)
        elif not bool(ok.all()):
            raise Refusal(explain())

    def uniform(self, shape: Shape, draw: int = 0) -> Array:
        """Uniform float32 in [0, 1). Different values of `draw` are independent."""
        return (self.random_bits(shape, draw) >> 8).astype(FLOAT32) * 2.0**-24


def _scramble(h: Array) -> Array:
    """A bijection of uint32 in which each input bit flips half of the output bits (Wellons's constants)."""
    h = (h ^ (h >> 16)) * np.uint32(0x7FEB352D)
    h = (h ^ (h >> 15)) * np.uint32(0x846CA68B)
    return h ^ (h >> 16)


def checked_indices(ctx: Context, port: str, indices: Array, size: int, wrap: bool = False) -> Array:
    """`indices` as int64 in [0, size). With `wrap`, a negative one counts from the end."""
    least = -size if wrap else 0
    wide = indices.astype(INT64)

    def explain() -> str:
        low = int(indices.min())
        return f"{port} must be from {least} to {size - 1}; got {low if low < least else int(indices.max())}"

    floor = least if indices.dtype.kind == "i" else 0  # a huge uint64 is negative as int64, and must not wrap
    ctx.insist((wide >= floor) & (wide < size), explain)
    return ctx.xp.where(wide < 0, wide + size, wide) if least else wide
