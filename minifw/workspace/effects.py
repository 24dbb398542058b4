"""Running an operator between two segments, on the blobs of a workspace."""

from minifw.backends.stage_info import DEFINITION, StageInfo
from minifw.runtime.bound_net import run_alone
from minifw.runtime.graph import Call
from minifw.runtime.random_keys import Draw
from minifw.workspace.blob import values_of
from minifw.workspace.store import BlobStore


def run_effect(call: Call, ws: BlobStore, draws: list[Draw]) -> None:
    sources = []
    for name in call.inputs:
        if (blob := ws.find(name)) is None or blob.content is None:
            raise ws.missing_input([call], name)
        sources.append(blob)
    outputs = run_alone(call, values_of(sources), ws.random_streams, draws, ws)
    for name, value in zip(call.outputs, outputs, strict=True):
        if value is not None:
            ws.create_blob(name).content = value


def describe_effect(call: Call, seconds: float | None = None) -> StageInfo:
    detail = "side effect" if call.op.traits.effect else "its shapes depend on data"
    return StageInfo((call.definition.type,), tuple(call.outputs[:1]), DEFINITION, detail, seconds=seconds)
