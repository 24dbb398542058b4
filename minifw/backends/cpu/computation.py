"""An executable from values to values, with what follows from the weights alone computed once."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from minifw.backends.cpu.executable import Executable
from minifw.backends.cpu.memory import Lease, Leased, address_of, allocate
from minifw.codegen import target
from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr
from minifw.planner.values import Form, Value


def _is_prepared(expr: Expr) -> bool:
    return expr.steady and expr.weighted


class _Recipe(NamedTuple):
    expr: Expr
    sources: list[int]
    """Positions among the computation's inputs."""
    key: bytes
    """Equal in every plan that prepares the same array from such sources."""


def _recipe(expr: Expr, positions: dict[Expr, int]) -> _Recipe:
    numbers = {e: i for i, e in enumerate(ex.reachable([expr], lambda _: False))}
    described = [
        (e.kind, e.size, e.dtype.str, [(numbers[arg.expr], *arg[1:]) for arg in e.args])
        + ((e.detail.tobytes(),) if e.kind == ex.DATA else () if e.kind == ex.INPUT else (e.detail,))
        for e in numbers
    ]
    key = hashlib.sha256(f"{target.current().description} {described}".encode()).digest()
    return _Recipe(expr, [positions[e] for e in numbers if e.kind == ex.INPUT], key)


class _Prepared(NamedTuple):
    serials: list[int]
    """Of the values that it was made from. It is kept by the first of them."""
    addresses: list[int]
    memory: Any


class Computation:
    def __init__(self, inputs: Sequence[Expr], outputs: Sequence[tuple[Expr, Form]]) -> None:
        self._inputs, self._target = inputs, target.current()
        results = list(dict.fromkeys(expr for expr, _ in outputs))
        self._sizes = [expr.size * expr.dtype.itemsize for expr in results]
        number = {expr: i for i, expr in enumerate(results)}
        self._outputs = [(number[expr], form) for expr, form in outputs]
        positions = {expr: i for i, expr in enumerate(inputs)}
        prepared = [e for e in ex.reachable(results, _is_prepared) if _is_prepared(e) and e.kind != ex.INPUT]
        self._recipes = [_recipe(expr, positions) for expr in prepared]
        self._weights = sorted({i for recipe in self._recipes for i in recipe.sources})
        self._key = hashlib.sha256(repr([(r.key, r.sources) for r in self._recipes]).encode()).digest()
        self._preparer: tuple[list[Expr], Executable] | None = None
        self.executable = Executable([*inputs, *prepared], results)

    def _prepare(self, inputs: Sequence[Value], addresses: list[int], serials: list[int]) -> _Prepared:
        """Find or compute each prepared array."""
        found, missing = [], []
        for recipe in self._recipes:
            owner, made_from = inputs[recipe.sources[0]], [inputs[i].serial for i in recipe.sources]
            kept = (owner.prepared or {}).get(recipe.key)
            if kept is None or kept.serials != made_from:
                block = allocate(recipe.expr.size * recipe.expr.dtype.itemsize)
                missing.append((recipe, kept := _Prepared(made_from, [block[0]], block)))
            found.append(kept)
        if missing:
            exprs = [recipe.expr for recipe, _ in missing]
            if (preparer := self._preparer) is None or preparer[0] != exprs:
                with target.using(self._target):
                    preparer = self._preparer = exprs, Executable(self._inputs, exprs)
            preparer[1].run([*addresses, *(kept.addresses[0] for _, kept in missing)])
        bundle = _Prepared(serials, [kept.addresses[0] for kept in found], found)
        for i, key, kept in [(self._weights[0], self._key, bundle), *((r.sources[0], r.key, k) for r, k in missing)]:
            inputs[i].prepared = {**(inputs[i].prepared or {}), key: kept}
        return bundle

    def run(self, inputs: Sequence[Value], seconds: list[float] | None = None) -> list[Value]:
        addresses = [value.address or address_of(value) for value in inputs]
        if self._weights:
            serials = [inputs[i].serial for i in self._weights]
            kept = (inputs[self._weights[0]].prepared or {}).get(self._key)
            if kept is None or kept.serials != serials:
                kept = self._prepare(inputs, addresses, serials)
            addresses += kept.addresses
        leases = list(map(Lease, self._sizes))
        self.executable.run(addresses + [lease.block[0] for lease in leases], seconds)
        return [Leased(leases[i], form) for i, form in self._outputs]
