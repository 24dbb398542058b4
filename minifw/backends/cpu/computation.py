"""An executable from values to values, with what follows from the weights alone computed once."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from numpy.typing import NDArray

from minifw.backends.cpu.executable import Executable
from minifw.backends.cpu.memory import (
    Lease,
    Leased,
    address_of,
    array_address,
    array_maker,
    lease_together,
    shelf_for,
)
from minifw.codegen import target
from minifw.planner import expressions as ex
from minifw.planner.backend import Bound
from minifw.planner.expressions import Expr
from minifw.planner.locks import planning
from minifw.planner.values import Form, Value


def _is_prepared(expr: Expr) -> bool:
    return expr.steady and expr.weighted


class _Key:
    """One object for each description. What a value keeps under it goes when the last plan that has it does."""


_keys = WeakValueDictionary[bytes, _Key]()


def _key_of(description: str) -> _Key:
    return _keys.setdefault(hashlib.sha256(description.encode()).digest(), _Key())


class _Recipe(NamedTuple):
    expr: Expr
    sources: list[int]
    """Positions among the computation's inputs."""
    key: _Key
    """Equal in every plan that prepares the same array from such sources."""


_kernel_text = lru_cache(maxsize=1024)(repr)


def _detail(expr: Expr) -> object:
    if expr.kind == ex.DATA:
        return expr.detail.tobytes()
    return None if expr.kind == ex.INPUT else _kernel_text(expr.detail) if expr.kind == ex.KERNEL else expr.detail


def _recipe(expr: Expr, positions: dict[Expr, int]) -> _Recipe:
    numbers = {e: i for i, e in enumerate(ex.reachable([expr], lambda _: False))}
    described = [
        (e.kind, e.size, e.dtype.str, _detail(e), [(numbers[a.expr], *a[1:]) for a in e.args]) for e in numbers
    ]
    key = _key_of(f"{target.current().description} {described}")
    return _Recipe(expr, [positions[e] for e in numbers if e.kind == ex.INPUT], key)


class _Prepared(NamedTuple):
    serials: list[int]
    """Of the values that it was made from. It is kept by the first of them."""
    addresses: list[int]
    memory: Any


def _keep(owner: Value, key: _Key, prepared: _Prepared) -> _Prepared:
    if (kept := owner.prepared) is None:
        kept = owner.prepared = WeakKeyDictionary()
    kept[key] = prepared
    return prepared


class Computation:
    def __init__(self, inputs: Sequence[Expr], outputs: Sequence[tuple[Expr, Form]]) -> None:
        self._inputs, self._target = inputs, target.current()
        results = list(dict.fromkeys(expr for expr, _ in outputs))
        self._sizes = [expr.size * expr.dtype.itemsize for expr in results]
        # The end of a run frees its predecessor's results and inputs at once, and the shelves need room for both.
        alike = Counter([*self._sizes, *(expr.size * expr.dtype.itemsize for expr in inputs if not expr.steady)])
        self._blocks = [(size, alike[size]) for size in self._sizes]
        number = {expr: i for i, expr in enumerate(results)}
        self._outputs = [(number[expr], form) for expr, form in outputs]
        positions = {expr: i for i, expr in enumerate(inputs)}
        prepared = [e for e in ex.reachable(results, _is_prepared) if _is_prepared(e) and e.kind != ex.INPUT]
        self._recipes = [_recipe(expr, positions) for expr in prepared]
        self._weights = sorted({i for recipe in self._recipes for i in recipe.sources})
        self._key = _key_of(repr([(id(r.key), r.sources) for r in self._recipes]))
        self._preparer: tuple[list[Expr], Executable] | None = None
        self.executable = Executable([*inputs, *prepared], results)

    def _prepare(self, inputs: Sequence[Value], addresses: list[int], serials: list[int]) -> _Prepared:
        """Find or compute each prepared array."""
        found: dict[int, _Prepared] = {}
        missing = []
        for i, recipe in enumerate(self._recipes):
            kept = (inputs[recipe.sources[0]].prepared or {}).get(recipe.key)
            if kept and kept.serials == [inputs[k].serial for k in recipe.sources]:
                found[i] = kept
            else:
                missing.append(i)
        if exprs := [self._recipes[i].expr for i in missing]:
            if (preparer := self._preparer) is None or preparer[0] != exprs:
                with planning, target.using(self._target):
                    preparer = self._preparer = exprs, Executable(self._inputs, exprs)
            places, memory = lease_together([expr.size * expr.dtype.itemsize for expr in exprs])
            preparer[1].run(addresses + places)
            for i, place in zip(missing, places, strict=True):
                _, sources, key = self._recipes[i]
                found[i] = _keep(
                    inputs[sources[0]], key, _Prepared([inputs[k].serial for k in sources], [place], memory)
                )
        bundle = _Prepared(serials, [found[i].addresses[0] for i in range(len(found))], found)
        return _keep(inputs[self._weights[0]], self._key, bundle)

    def _addresses(self, inputs: Sequence[Value]) -> tuple[list[int], _Prepared | None]:
        """Of the inputs and the prepared arrays, with what keeps those alive."""
        addresses = [value.address or address_of(value) for value in inputs]
        if not self._weights:
            return addresses, None
        serials = [inputs[i].serial for i in self._weights]
        kept = None if (known := inputs[self._weights[0]].prepared) is None else known.get(self._key)
        if kept is None or kept.serials != serials:
            kept = self._prepare(inputs, addresses, serials)
        return addresses + kept.addresses, kept

    def run(self, inputs: Sequence[Value], seconds: list[float] | None = None) -> list[Leased]:
        addresses, _kept = self._addresses(inputs)
        leases = [Lease(shelf_for(size, alike)) for size, alike in self._blocks]
        self.executable.run(addresses + [lease.block[0] for lease in leases], seconds)
        return [Leased(leases[i], form) for i, form in self._outputs]

    def bind(self, inputs: Sequence[Value], varying: Sequence[int]) -> Bound | None:
        if len(self._outputs) > len(self._sizes) or not all(self._sizes) or set(varying) & set(self._weights):
            return None
        fixed, kept = self._addresses(inputs)
        alive = [kept, *(value for i, value in enumerate(inputs) if i not in varying)]
        makers, execute = [array_maker(form, len(self._outputs)) for _, form in self._outputs], self.executable.run

        def run(arrays: Sequence[NDArray[Any]], alive: object = alive) -> list[NDArray[Any]]:
            addresses, results = fixed.copy(), []
            for i, array in zip(varying, arrays):  # noqa: B905, the check would be a tenth of the overhead
                addresses[i] = array_address(array)
            for make in makers:
                results.append(array := make())
                addresses.append(array_address(array))
            execute(addresses)
            return results

        return run
