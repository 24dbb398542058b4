"""RNN, GRU and LSTM."""

from functools import partial
from typing import Any, Literal

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import EXPORTS, IMPORTS
from minifw.ops.schema import REGISTRY
from minifw.refusals import require
from minifw.tensor_types import INT32

_SWAP = (1, 0, 2)


def _import_recurrent(
    kind: str,
    g: NetBuilder,
    *inputs: Symbol | None,
    activation_alpha: Any = None,
    activation_beta: Any = None,
    activations: Any = None,
    clip: float | None = None,
    direction: str | None = None,
    hidden_size: int = 0,  # which R's shape tells too
    input_forget: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int | None = None,
) -> list[Symbol]:
    """With `layout` 1, the batch is the first axis of X, Y and the states."""
    schema = REGISTRY[kind].schema
    if kind == "RNN" and direction != "bidirectional" and len(activations or ()) == 2:  # as ONNX's default has
        activations = activations[:1]
    given = dict(zip(schema.inputs.single, inputs, strict=False))
    for port in ("X", "initial_h", "initial_c") if layout else ():
        given[port] = (x := given.get(port)) and g.transpose(x, _SWAP)
    y, *states = g.gapped(
        kind,
        given,
        len(schema.outputs.single),
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        input_forget=input_forget,
        linear_before_reset=linear_before_reset,
    )
    return [g.transpose(y, (2, 0, 1, 3)), *(g.transpose(x, _SWAP) for x in states)] if layout else [y, *states]


def _export_recurrent(g: GraphBuilder, op: Any, *inputs: Symbol) -> list[Symbol]:
    given = [x and (g.widened(x) if x.dtype.kind == "f" else g.cast(x, INT32)) for x in op.with_gaps(inputs)]
    r = inputs[2]
    require(r.shape[2] is not None, f"the number of hidden units must be fixed; got R {r.shape}")
    functions = [each.op for each in op.functions]
    return g.nodes(
        op.definition.type,
        given,
        len(op.schema.outputs.single),
        activation_alpha=[each.alpha for each in functions if hasattr(each, "alpha")] or None,
        activation_beta=[each.beta for each in functions if hasattr(each, "beta")] or None,
        activations=[each.definition.type for each in functions] if op.activations else None,
        clip=op.clip,
        direction=op.direction,
        hidden_size=r.shape[2],
        input_forget=int(getattr(op, "input_forget", 0)) or None,
        linear_before_reset=int(getattr(op, "linear_before_reset", 0)) or None,
    )


for _kind in ("RNN", "GRU", "LSTM"):
    IMPORTS[_kind] = partial(_import_recurrent, _kind)
    EXPORTS[_kind] = _export_recurrent
