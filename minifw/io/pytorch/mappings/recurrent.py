"""LSTM, GRU and plain recurrent layers."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from minifw.io.building.symbols import Symbol
from minifw.io.pytorch.mappings.layers import dropout
from minifw.io.pytorch.rules import RULES, AtenBuilder
from minifw.refusals import require

_SWAP = (1, 0, 2)


class _Cell(NamedTuple):
    kind: str
    gates: Sequence[int]
    """For each of minifw's, its position among PyTorch's."""
    activation: str | None = None


def _in_gate_order(g: AtenBuilder, cell: _Cell, w: Symbol) -> Symbol:
    gates = g.ops("Split", [w], len(cell.gates), axis=0)
    return g.op("Concat", *(gates[i] for i in cell.gates), axis=0)


def _layer(
    g: AtenBuilder, cell: _Cell, x: Symbol, states: Sequence[Symbol], ways: Sequence[Sequence[Symbol]]
) -> list[Symbol]:
    """`ways` has the weights and then the biases of each direction."""
    ordered = [[_in_gate_order(g, cell, w) for w in weights] for weights in ways]
    w, r, *biases = (g.op("Concat", *each, axis=0, add_axis=1) for each in zip(*ordered, strict=True))
    inputs = {"X": x, "W": w, "R": r, "B": g.op("Concat", *biases, axis=1) if biases else None}
    y, *last = g.gapped(
        cell.kind,
        inputs | dict(zip(("initial_h", "initial_c"), states, strict=False)),
        1 + len(states),
        direction="bidirectional" if ways[1:] else None,
        activations=cell.activation and [cell.activation] * len(ways),
        linear_before_reset=1 if cell.kind == "GRU" else None,
    )
    return [g.reshape(g.transpose(y, (0, 2, 1, 3)), [0, 0, -1]), *last]


def _recurrent(
    cell: _Cell,
    g: AtenBuilder,
    x: Symbol,
    initial: Symbol | Sequence[Symbol],
    weights: Sequence[Symbol],
    has_biases: bool,
    layers: int,
    ratio: float,
    training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> list[Symbol]:
    each_way = 4 if has_biases else 2
    directions = 2 if is_bidirectional else 1
    require(len(weights) == layers * directions * each_way, "it has no projections")
    ways = [weights[i : i + each_way] for i in range(0, len(weights), each_way)]
    states = [
        g.ops("Split", [state], layers, axis=0) for state in ([initial] if isinstance(initial, Symbol) else initial)
    ]
    y = g.transpose(x, _SWAP) if batch_first else x
    finals = []
    for i, first in enumerate(zip(*states, strict=True)):
        given = dropout(g, y, ratio, training) if i else y
        y, *last = _layer(g, cell, given, first, ways[i * directions : (i + 1) * directions])
        finals.append(last)
    last_states = [g.op("Concat", *each, axis=0) for each in zip(*finals, strict=True)]
    return [g.transpose(y, _SWAP) if batch_first else y, *last_states]


RULES["lstm.input"] = partial(_recurrent, _Cell("LSTM", (0, 3, 1, 2)))
RULES["gru.input"] = partial(_recurrent, _Cell("GRU", (1, 0, 2)))
RULES["rnn_tanh.input"] = partial(_recurrent, _Cell("RNN", (0,)))
RULES["rnn_relu.input"] = partial(_recurrent, _Cell("RNN", (0,), "Relu"))
