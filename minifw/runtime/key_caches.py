"""Cutting a decoder around its attention.

Its key cache grows with every token, so whatever sees it needs a new plan each time. The layers between two attentions
do not see it. As segments of their own, they keep their plans.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from itertools import pairwise

from minifw.runtime.graph import Call


def _is(call: Call, *kinds: str) -> bool:
    return call.definition.type in kinds


def _last_readers(calls: Sequence[Call]) -> dict[str, int]:
    return {name: i for i, call in enumerate(calls) for name in call.inputs}


def with_late_aliases(calls: Sequence[Call]) -> list[Call]:
    """An input's Alias goes just before the first reader of its elements. In an earlier segment, it would be a copy.

    It passes no side effect, which must not happen for an input that it refuses.
    """
    writes = Counter(name for call in calls for name in call.writes)
    last_reader = _last_readers(calls)
    waiting: dict[str, Call] = {}
    ordered: list[Call] = []
    for i, call in enumerate(calls):
        for name in filter(waiting.__contains__, list(waiting) if call.op.traits.effect else call.inputs):
            ordered.append(copy(waiting[name]) if _is(call, "Shape") else waiting.pop(name))
        is_of_input = _is(call, "Alias") and not writes[call.inputs[0]]
        if is_of_input and writes[call.outputs[0]] == 1 and last_reader.get(call.outputs[0], i) > i:
            waiting[call.outputs[0]] = call
        else:
            ordered.append(call)
    return ordered


def find_attentions(calls: Sequence[Call], outputs: Collection[str]) -> Iterator[range]:
    """Each starts where an input is extended into an output, and ends when a product has summed over that length."""
    aliases = {call.outputs[0] for call in calls if _is(call, "Alias")}
    last_reader = _last_readers(calls)
    grown: set[str] = set()
    start = 0
    for i, call in enumerate(calls):
        extends = _is(call, "Concat", "Attention") and not aliases.isdisjoint(call.inputs)
        extends = extends and any(name in outputs for name in call.outputs)
        if extends and not grown:
            start = i
            while start and _is(calls[start - 1], "Alias"):
                start -= 1
        if (extends and _is(call, "Attention")) or (_is(call, "BatchMatMul") and grown.issuperset(call.inputs)):
            yield range(start, max([i, *(last_reader.get(name, i) for name in grown)]) + 1)
            grown = set()
        elif extends or not (_is(call, "Shape") or grown.isdisjoint(call.inputs)):
            grown.update(call.outputs)


def around_attentions(blocks: Sequence[range], attentions: Sequence[range]) -> list[range]:
    """Repeated blocks, where the attentions and all that lies between two take the place of the decoder's layers."""
    others = [block for block in blocks if block.stop <= attentions[0].start or attentions[-1].stop <= block.start]
    return [*others, *attentions, *(range(first.stop, second.start) for first, second in pairwise(attentions))]


def first_layer(calls: Sequence[Call]) -> int:
    """Before it come the masks, which grow too."""
    return next((i for i, call in enumerate(calls) if call.op.traits.weights or _is(call, "BatchMatMul")), 0)
