"""Running an operator with side effects. It sees the blobs, and its outputs' types are whatever it returns."""

import numpy as np

from minifw.backends.registry import backend_for
from minifw.backends.stage_info import DEFINITION, StageInfo
from minifw.backends.values import OPAQUE_FORM, Value
from minifw.ops.context import Context, Opaque
from minifw.ops.errors import OperatorError
from minifw.refusals import Refusal, require
from minifw.runtime.graph import Call
from minifw.tensor_types import Array
from minifw.workspace.blob import values_of
from minifw.workspace.store import BlobStore


def _in_private_layout(y: Array, like: Value) -> bool:
    """Whether a result kept its input's private layout, as a gradient does that is averaged over ranks."""
    if not (like.form.strides and isinstance(y, np.ndarray) and isinstance(x := like.data, np.ndarray)):
        return False
    return (y.shape, y.dtype) == (x.shape, x.dtype) and y.squeeze().strides == x.squeeze().strides


def _compute(call: Call, ws: BlobStore, inputs: list[Value]) -> list[Value | None]:
    backend = backend_for(call.device)
    call.check_inputs([x.form for x in inputs])
    with backend.activate():
        results = call.op.forward(Context(backend.xp, call.definition, blobs=ws), *(x.data for x in inputs))
        require(len(results) >= len(call.outputs), f"it gave {len(results)} outputs; {len(call.outputs)} are named")
        outputs: list[Value | None] = []
        for i, (port, y) in enumerate(zip(call.op.output_ports, results, strict=False)):
            if y is None:  # the operator wrote this blob itself
                outputs.append(None)
            elif isinstance(y, Opaque | bytes):
                outputs.append(Value(y, OPAQUE_FORM))
            elif i < len(inputs) and _in_private_layout(y, inputs[i]):
                y.setflags(write=False)
                outputs.append(Value(y, inputs[i].form))
            else:
                outputs.append(backend_for(call.device_at(port)).adopt(y))
    return outputs


def run_effect(call: Call, ws: BlobStore) -> None:
    sources = []
    for name in call.inputs:
        if (blob := ws.find(name)) is None or blob.content is None:
            raise ws.missing_input([call], name)
        sources.append(blob)
    inputs = values_of(sources)
    types = [x.form.type for x in inputs]
    try:
        outputs = _compute(call, ws, inputs)
    except Refusal as refusal:
        raise OperatorError.of(call.definition, refusal, types) from None
    except Exception as problem:
        raise OperatorError.of(call.definition, f"{type(problem).__name__}: {problem}", types) from problem
    for name, value in zip(call.outputs, outputs, strict=True):
        if value is not None:
            ws.create_blob(name).content = value


def describe_effect(call: Call, seconds: float | None = None) -> StageInfo:
    return StageInfo((call.definition.type,), tuple(call.outputs[:1]), DEFINITION, "side effect", seconds=seconds)
