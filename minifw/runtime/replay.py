"""Computing again what a run did not store, from what its recipe remembers."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

from minifw import tuning
from minifw.backends.values import Value
from minifw.runtime.graph import Node, Tensor
from minifw.runtime.plan import Plan
from minifw.system.locks import planning
from minifw.system.threads import thread_count


def _ancestry(
    nodes: Sequence[Node], wanted: Iterable[Tensor], known: Container[Tensor]
) -> tuple[list[Node], list[Tensor]]:
    """The nodes that lead to the wanted tensors, and the inputs and known tensors that they start from."""
    needed = dict.fromkeys(wanted)
    found = []
    for node in reversed(nodes):
        if results := [y for y in node.outputs if y in needed and y not in known]:
            found.append(node)
            needed.update(dict.fromkeys(node.reads))
            for y in results:
                del needed[y]
    return found[::-1], list(needed)


def _never_replayed(nodes: Sequence[Node], inputs: Collection[Tensor]) -> set[Tensor]:
    """What updates a table, and what is read from one if that is little. A recipe then need not hold on to it."""
    found = {y for node in nodes if node.updates_rows for y in node.outputs}
    readings: dict[Tensor, set[Tensor]] = {
        x: set() for node in nodes for x in compress(node.inputs, node.call.inputs_in(node.call.op.traits.tables))
    }
    readings.update((y, set()) for y in found)
    for node in nodes:
        for x in filter(readings.__contains__, () if node.updates_rows else node.inputs):
            readings[x].update(node.outputs)
    kept = {*inputs, *found}
    for table, results in readings.items():
        if table in kept and sum(y.type.nbytes for y in results) <= tuning.SMALL_READ * table.type.nbytes:
            found |= results
    return found


class Replay(NamedTuple):
    plan: Plan
    share: float
    """Of the whole segment's work."""


class SegmentPlan(Plan):
    """The plan of a whole segment. Its outputs are the blobs `names`, and then what else a replay would start from.

    `last` is the final tensor of each blob that it writes. Those that are `pinned` are read through the recipe.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: list[Tensor],
        last: Mapping[str, Tensor],
        stored: Collection[str],
        pinned: Collection[str],
        compiled: bool,
    ) -> None:
        self.last = last
        self.names = [name for name in last if name in stored]
        self.unstored = [y for name, y in last.items() if name not in stored]
        _, sources = _ancestry(nodes, self.unstored, _never_replayed(nodes, inputs))
        for x in (*sources, *(last[name] for name in pinned)):
            x.remembered = True
        remembered = (y for node in nodes for y in node.outputs if y.remembered)
        outputs = list(dict.fromkeys([*(last[name] for name in self.names), *remembered]))
        super().__init__(nodes, inputs, outputs, compiled)
        self.remembers = [x.remembered for x in (*inputs, *outputs)]
        self._nodes = nodes
        self._replays: dict[tuple[Any, ...], Replay] = {}

    def replay(
        self, wanted: Sequence[Tensor], known: Mapping[Tensor, Value], row_major: bool = False
    ) -> tuple[Sequence[Value], float]:
        """The values that a run gave the wanted tensors, and the share of its work that they took."""
        nodes, sources = _ancestry(self._nodes, wanted, known)
        values = [known[x] for x in sources]
        key = (thread_count(), row_major, tuple(wanted), *sources, *(value.form for value in values))
        with planning:
            if key not in self._replays:
                given = dict(zip(sources, values, strict=True))
                self._replays[key] = self._make_replay(nodes, given, wanted, row_major)
                if len(self._replays) > tuning.MAX_REPLAYS:
                    del self._replays[next(iter(self._replays))]
            plan, share = self._replays[key]
        return plan.run(values), share

    def _make_replay(
        self, nodes: Sequence[Node], sources: Mapping[Tensor, Value], wanted: Sequence[Tensor], row_major: bool
    ) -> Replay:
        """A plan chooses its tensors' layouts, so it gets twins of them. The nodes' twins keep the run's choices."""
        twins = {x: replace(x, strides=value.form.strides) for x, value in sources.items()}
        inputs = list(twins.values())
        twin_nodes = []
        for node in nodes:
            outputs = [replace(y, strides=None, row_major=row_major) for y in node.outputs]
            key = node.key and twins[node.key]
            twin_nodes.append(replace(node, inputs=[twins[x] for x in node.inputs], outputs=outputs, key=key))
            for y, twin in zip(node.outputs, outputs, strict=True):
                twins.setdefault(y, twin)
        plan = Plan(twin_nodes, inputs, [twins[y] for y in wanted], compiled=True)
        return Replay(plan, sum(node.work for node in nodes) / max(sum(node.work for node in self._nodes), 1))
