"""The keys from which a run's random operators draw their numbers."""

import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minifw.backends.registry import backend_for
from minifw.backends.values import Value
from minifw.runtime.graph import Call
from minifw.runtime.segment import Segment
from minifw.system.devices import CPU
from minifw.system.locks import fork_safe_lock
from minifw.tensor_types import UINT32

_drawing = fork_safe_lock()  # threads that share a Predictor share its random streams

Streams = dict[str, int]
"""The next key of each random operator, by its first output."""


class _Advanced(int):
    """A stream's key as a run left it, and not as a checkpoint restored it."""


class KeyedStreams(Streams):
    """Streams that all start from one key."""

    def __init__(self, key: object) -> None:
        self._key = key

    def get(self, stream: str, default: object = None) -> int:
        return super().get(stream, _digest(self._key, stream))


class Draw(NamedTuple):
    stream: str
    before: int | None
    after: int


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def key_value(key: int) -> Value:
    return backend_for(CPU).adopt(np.array(divmod(key, 1 << 32), UINT32))


def _first_key(call: Call, *place: object) -> int:
    return int.from_bytes(os.urandom(8)) if call.seed is None else _digest(call.seed, *place)


def _advance(stream: str, first: int, streams: Streams, draws: list[Draw]) -> int:
    with _drawing:
        key = streams.get(stream, first)
        draws.append(Draw(stream, streams.get(stream), _Advanced(_digest(key))))
        streams[stream] = draws[-1].after
    return key


def draw_keys(segment: Segment, streams: Streams, draws: list[Draw], salt: int = 0) -> list[Value]:
    """A key for each random operator. With a seed, a one-off run always gets the same ones. `draws` is a log."""
    keys = []
    for i, call in enumerate(segment.random):
        key = _first_key(call, segment.position, i)
        if not segment.one_off and call.op.draws:
            key = _advance(call.outputs[0], key, streams, draws)
        keys.append(key_value(_digest(key, salt) if salt else key))
    return keys


def draw_seeds(call: Call, streams: Streams, draws: list[Draw]) -> tuple[int, int]:
    """For a random operator with side effects, the key of this run and of the next. One-off runs move on too."""
    key = _advance(call.outputs[0], _first_key(call, call.outputs[0]), streams, draws)
    return key, _digest(key)


def merged(draws: Sequence[Draw]) -> list[Draw]:
    """A log that takes back as much, with one entry for each stream."""
    latest: dict[str, Draw] = {}
    for draw in draws:
        earlier = latest.get(draw.stream)
        latest[draw.stream] = draw._replace(before=earlier.before) if earlier and earlier.after is draw.before else draw
    return list(latest.values())


def take_back(streams: Streams, draws: Sequence[Draw]) -> None:
    """After a failed run. A stream that has moved on since stays, for that was a later run or another thread."""
    for stream, before, after in reversed(draws):
        if streams.get(stream) is not after:
            continue
        if before is None:
            del streams[stream]
        else:
            streams[stream] = before


def restart(streams: Streams, stream: str) -> None:
    """Let a stream begin from its seed again, unless a checkpoint has restored it."""
    if isinstance(streams.get(stream), _Advanced):
        del streams[stream]
