"""Running an operator between two segments, on the blobs of a workspace."""

from functools import partial
from typing import TypeVar

from minifw.backends.stage_info import DEFINITION, StageInfo
from minifw.backends.values import Value
from minifw.ops.random_streams import RandomStreams
from minifw.runtime.bound import Scope
from minifw.runtime.bound_net import Forward, run_alone
from minifw.runtime.graph import Call
from minifw.runtime.random_keys import Draw
from minifw.workspace.blob import values_of
from minifw.workspace.store import BlobStore

Store = TypeVar("Store", bound=BlobStore)


def inputs_of(call: Call, ws: BlobStore) -> list[Value]:
    sources = []
    for name in call.inputs:
        if (blob := ws.find(name)) is None or blob.content is None:
            raise ws.missing_input([call], name)
        sources.append(blob)
    return values_of(sources)


def run_effect(call: Call, ws: BlobStore, draws: list[Draw], forward: Forward | None = None) -> None:
    outputs = run_alone(call, inputs_of(call, ws), ws.random_streams, draws, ws, partial(BoundEffect, ws), forward)
    for name, value in zip(call.outputs, outputs, strict=True):
        if value is not None:
            ws.create_blob(name).content = value


def filled(ws: Store, scope: Scope) -> Store:
    for name, value in scope.items():
        ws.create_blob(name).content = value.frozen()
    return ws


class BoundEffect:
    """An operator with side effects in a bound net. It sees the values of one call as a workspace `like` the given."""

    def __init__(self, like: BlobStore, call: Call) -> None:
        self._kind = type(like)
        self._root_folder = like.root_folder
        self._call = call

    def run(self, scope: Scope, streams: RandomStreams, draws: list[Draw]) -> None:
        ws = filled(self._kind(), scope)
        ws.root_folder = self._root_folder
        ws.random_streams = streams
        run_effect(self._call, ws, draws)
        scope.update((name, blob.value) for name, blob in ws.blobs.items() if blob.content is not None)


def describe_effect(call: Call, seconds: float | None = None) -> StageInfo:
    detail = "side effect" if call.op.traits.effect else "its shapes depend on data"
    return StageInfo((call.definition.type,), tuple(call.outputs[:1]), DEFINITION, detail, seconds=seconds)
