"""What follows from the weights alone, such as packed filters. It is computed once, and kept on the weights' values."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

from minifw import tuning
from minifw.backends.cpu.linking import LinkedTable
from minifw.backends.cpu.memory import lease_together
from minifw.backends.cpu.table import assemble
from minifw.backends.values import Value
from minifw.codegen import target
from minifw.compiler.ir.expressions import Expr, Input, KernelCall, reachable
from minifw.system.locks import planning


class _Key:
    """One object for each description. What a value keeps under it goes when the last plan that has it does."""


_keys = WeakValueDictionary[bytes, _Key]()
_kernel_text = lru_cache(maxsize=tuning.REMEMBERED_LAYERS)(repr)


def _key_of(description: str) -> _Key:
    return _keys.setdefault(hashlib.sha256(description.encode()).digest(), _Key())


class _Derived(NamedTuple):
    expr: Expr
    sources: list[int]
    """The positions of the inputs that it follows from."""
    key: _Key
    """Equal in every plan that prepares the same array from such sources."""

    @classmethod
    def of(cls, expr: Expr, positions: Mapping[Expr, int]) -> Self:
        numbers = {term: i for i, term in enumerate(reachable([expr]))}
        described = []
        for term in numbers:
            settings = _kernel_text(term.kernel) if isinstance(term, KernelCall) else term.settings
            args = [(numbers[arg.expr], arg.dims, arg.offset) for arg in term.args]
            described.append((type(term).__name__, term.size, term.dtype.str, settings, args))
        sources = [positions[term] for term in numbers if isinstance(term, Input)]
        return cls(expr, sources, _key_of(f"{target.current().description} {described}"))


class Kept(NamedTuple):
    """Prepared arrays, which live as long as this does."""

    serials: list[int]
    """Of the values that they were made from. The first of those keeps them."""
    addresses: list[int]
    memory: Any


def _keep(owner: Value, key: _Key, kept: Kept) -> Kept:
    if (shelf := owner.prepared) is None:
        shelf = owner.prepared = WeakKeyDictionary()
    shelf[key] = kept
    return kept


def _find(inputs: Sequence[Value], sources: Sequence[int], key: _Key) -> Kept | None:
    """What was made from the very values that are at `sources` now."""
    shelf = inputs[sources[0]].prepared
    kept: Kept | None = None if shelf is None else shelf.get(key)
    return kept if kept and kept.serials == [inputs[i].serial for i in sources] else None


class Prepared:
    """The largest expressions under some results that follow from weights alone."""

    def __init__(self, inputs: Sequence[Expr], results: Sequence[Expr]) -> None:
        self._inputs = inputs
        self._target = target.current()
        outermost = reachable(results, lambda expr: expr.is_prepared)
        self.exprs = [expr for expr in outermost if expr.is_prepared and not isinstance(expr, Input)]
        positions = {expr: i for i, expr in enumerate(inputs)}
        self._derived = [_Derived.of(expr, positions) for expr in self.exprs]
        self.weights = sorted({i for derived in self._derived for i in derived.sources})
        self._key = _key_of(repr([(id(derived.key), derived.sources) for derived in self._derived]))
        self._last_table: tuple[list[Expr], LinkedTable] | None = None

    def arrays(self, inputs: Sequence[Value], addresses: list[int]) -> Kept:
        """One for each of `exprs`. `addresses` are those of the inputs."""
        if not self.weights:
            return _NOTHING
        return _find(inputs, self.weights, self._key) or self._gather(inputs, addresses)

    def _gather(self, inputs: Sequence[Value], addresses: list[int]) -> Kept:
        """Another plan may have prepared some, and after a feed only those of that weight are outdated."""
        found = {each.expr: kept for each in self._derived if (kept := _find(inputs, each.sources, each.key))}
        if missing := [each for each in self._derived if each.expr not in found]:
            places, memory = lease_together([each.expr.nbytes for each in missing])
            table = self._table_for([each.expr for each in missing])
            table.run(table.bases(addresses + places))
            for (expr, sources, key), place in zip(missing, places, strict=True):
                kept = Kept([inputs[i].serial for i in sources], [place], memory)
                found[expr] = _keep(inputs[sources[0]], key, kept)
        places = [found[expr].addresses[0] for expr in self.exprs]
        together = Kept([inputs[i].serial for i in self.weights], places, list(found.values()))
        return _keep(inputs[self.weights[0]], self._key, together)

    def _table_for(self, exprs: list[Expr]) -> LinkedTable:
        last = self._last_table
        if last is None or last[0] != exprs:
            with planning, target.using(self._target):
                last = self._last_table = exprs, LinkedTable(assemble(self._inputs, exprs))
        return last[1]


_NOTHING = Kept([], [], None)
