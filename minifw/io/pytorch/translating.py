"""From nodes to operators.

A blob never changes, so a write gives its root a new value, and a view is taken anew from the value that its root has.
"""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

import minifw.io.pytorch.mappings  # noqa: F401
from minifw.io.building.operator_builder import definition
from minifw.io.building.symbols import Symbol, needed_steps
from minifw.io.pytorch.facts import SYMBOLIC, TensorFacts, as_list, facts_of, hint, is_detached, root_of, view_chain
from minifw.io.pytorch.rules import (
    DTYPES,
    NO_RULE,
    RULES,
    AtenBuilder,
    gradient_inputs,
    rule_arguments,
    rule_name,
    symbol_for,
)
from minifw.ops.schema import REGISTRY
from minifw.proto.precision import BFLOAT16_ENGINE
from minifw.refusals import Refusal, require
from minifw.tensor_types import INT64, DType, TensorType
from minifw.workspace.explaining import infer_types


def _applied(g: AtenBuilder, node: Node, read: Callable[[Node], Any], dtype: DType | None = None) -> list[Symbol]:
    """What its rule gives, with the types that PyTorch found, or with another type of elements."""
    facts = facts_of(node)
    arguments: Any = map_arg(rule_arguments(node), read)
    wanted = [symbol_for("", y) for y in as_list(facts.result)]
    for y in wanted:
        y.dtype = dtype or y.dtype
    g.place = node.name
    g.result = wanted[0]
    g.result_count = len(wanted)
    g.needs_grad = facts.needs_grad
    first_step = len(g.steps)
    results = as_list(RULES[rule_name(node)](g, *arguments))
    if any(y.dtype == torch.bfloat16 for y in facts.tensors):
        for step in g.steps[first_step:]:
            step.arguments["engine"] = BFLOAT16_ENGINE
    for y, kind in zip(results, wanted, strict=False):
        g.typed(y, kind.dtype, kind.shape)
    if isinstance(facts.result, SYMBOLIC):
        g.numbers.update(results)
    return results


class Translator:
    """For consecutive nodes. `outside` gives the symbol for a root that none of them made."""

    def __init__(self, g: AtenBuilder, outside: Callable[[Node], Symbol]) -> None:
        self.g = g
        self._outside = outside
        self._values: dict[Node, Any] = {}
        """Of each root, as it is now."""
        self._views: dict[Node, tuple[Symbol, Any]] = {}
        """With the value of the root that each was taken from."""
        self.inputs: list[Node] = []
        self.written: dict[Node, None] = {}
        """The roots that have been changed."""
        self._sources: dict[Node, int] = {}

    def sources(self, node: Node) -> int:
        """The inputs to which it passes gradients, as a bit for each."""
        return 0 if is_detached(node) else self._sources[root_of(node)]

    def read(self, node: Node) -> Any:
        root = root_of(node)
        if root not in self._values:
            self._values[root] = x = self._outside(root)
            self._sources[root] = facts_of(root).needs_grad << len(self.inputs)
            self.inputs.append(root)
            if isinstance(facts_of(root).result, SYMBOLIC):
                self.g.numbers.add(x)
        value = self._values[root]
        if node is root:
            return value
        if node not in self._views or self._views[node][0] is not value:
            self._views[node] = value, self._result(node, self._evaluated(node))
        return self._views[node][1]

    def _result(self, node: Node, results: list[Symbol]) -> Any:
        wanted = facts_of(node).result
        return results[: len(wanted)] if isinstance(wanted, list) else results[0]

    def _evaluated(self, node: Node) -> list[Symbol]:
        g = self.g
        results = _applied(g, node, self.read)
        if facts_of(node).with_grad or not any(map(self.sources, gradient_inputs(node))):
            return results
        return [g.typed(g.op("StopGradient", y), y.dtype, y.shape) for y in results]

    def _scattered(self, view: Node, value: Symbol) -> Symbol:
        """The root with new elements in a view of it. That view of the numbers from 0 up shows where they go."""
        g = self.g
        *views, root = view_chain(view)
        old = self.read(root)
        flat = g.reshape(old, [-1])
        shape = g.shape_of(old)
        count = g.op("Size", old) if None in old.shape else int(np.prod(old.shape))
        places: Any = g.typed(g.op("Reshape", g.positions(count), shape), INT64, old.shape)
        for each in reversed(views):
            base = facts_of(each).base
            moved = _applied(g, each, lambda x: places if x is base else self.read(x), INT64)  # noqa: B023
            places = self._result(each, moved)
        new = g.op("ScatterND", flat, g.reshape(places, [-1, 1]), g.reshape(value, [-1]))
        return g.typed(g.op("Reshape", new, shape), old.dtype, old.shape)

    def _write(self, target: Node, value: Symbol, sources: int) -> None:
        root = root_of(target)
        if target is root:
            self._values[root] = value
        else:
            self._values[root] = self._scattered(target, value)
            self._views[target] = self._values[root], value
        self._sources[root] |= sources
        self.written[root] = None

    def run(self, node: Node) -> None:
        """Translate a node that is no view."""
        facts = facts_of(node)
        if rule_name(node) == "getitem":
            whole, index = node.args
            results = [self.read(whole)[index]]  # type: ignore[arg-type]
        else:
            results = self._evaluated(node)
        sources = reduce(or_, map(self.sources, gradient_inputs(node)), 0) if facts.needs_grad else 0
        if facts.is_in_place:
            self._write(facts.writes[0], results[0], sources)
            return
        self._values[node] = self._result(node, results)
        self._sources[node] = sources
        for target, value in zip(facts.writes, results[len(results) - len(facts.writes) :], strict=True):
            old = self.read(target)
            self._write(target, self.g.typed(value, old.dtype, old.shape), 0)


def _example_type(x: Any) -> TensorType:
    if isinstance(x, TensorFacts):
        return TensorType(tuple(map(hint, x.shape)), DTYPES[x.dtype])
    return TensorType.holding(np.asarray(hint(x), symbol_for("", x).dtype))


def _require_kinds(node: Node, with_autocast: bool) -> None:
    for x in (x for each in (*node.all_input_nodes, node) for x in as_list(facts_of(each).result)):
        if isinstance(x, TensorFacts):
            require(x.is_plain, "minifw takes only dense tensors on the CPU")
            is_known = x.dtype in DTYPES and (with_autocast or x.dtype != torch.bfloat16)
            require(is_known, f"minifw does not take {x.dtype} from PyTorch")
        require(
            None not in map(hint, x.shape if isinstance(x, TensorFacts) else [x]),
            "a size or a number depends on the elements of a tensor",
        )


def refusal_of(node: Node, with_autocast: bool = False, may_draw: bool = True) -> str | None:
    """Why a node cannot be translated. Its rule is tried alone, and must give PyTorch's types for the example."""
    g = AtenBuilder(x.name for x in node.all_input_nodes)
    try:
        _require_kinds(node, with_autocast)
        require(rule_name(node) in RULES, NO_RULE)
        given = {x: symbol_for(x.name, facts_of(x).result) for x in node.all_input_nodes}
        g.numbers.update(symbol for x, symbol in given.items() if isinstance(facts_of(x).result, SYMBOLIC))
        results = _applied(g, node, given.__getitem__)
        steps = needed_steps(g.steps, results)
        require(
            may_draw or not any(REGISTRY[step.kind].traits.random for step in steps), "PyTorch draws the random numbers"
        )
        types = {x.name: _example_type(facts_of(x).result) for x in given}
        types |= {
            x.name: TensorType.holding(a) if x.constant is not None else TensorType(a.shape, a.dtype)
            for x, a in g.arrays.items()
        }
        types = infer_types(map(definition, steps), types)
        for y, wanted in zip(results, map(_example_type, as_list(facts_of(node).result)), strict=False):
            got = types[y.name]
            require((got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"minifw would give {got}, not {wanted}")
    except (Refusal, RuntimeError, TypeError, ValueError, OverflowError) as problem:
        return str(problem).partition("\n")[0]
    return None
