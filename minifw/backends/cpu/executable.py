"""Linked code as a function from values to values."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minifw.backends.cpu.code import Code
from minifw.backends.cpu.linking import LinkedTable
from minifw.backends.cpu.memory import LINE, Lease, Leased, address_of, array_address, array_maker, shelf_for
from minifw.backends.cpu.prepared import Kept, Prepared
from minifw.backends.interface import Refuse, Run, Runner, Saved, with_fixed
from minifw.backends.values import Form, Value, Writable, form_of
from minifw.compiler.rounding import round_up
from minifw.system.devices import CPU
from minifw.system.locks import cached_property

V = TypeVar("V", bound=Value)


class _Leasing(NamedTuple):
    wanted: list[tuple[int, int]]
    """The arguments of `shelf_for`, for each lease of a run."""
    blocks: list[tuple[int, int]]
    """The lease of each, and its start there."""
    outputs: list[tuple[int, int, Form]]
    """Likewise, with their forms."""


class CpuExecutable(Runner):
    def __init__(self, code: Code, refusals: Sequence[Refuse]) -> None:
        """The code's functions have been loaded. There is a refusal for each of its checks."""
        self.code = code
        self._outputs = [(i, form_of(shape, np.dtype(kind), CPU, strides)) for i, shape, kind, strides in code.outputs]
        self._refusals = refusals
        self._blocks = code.blocks
        self._prepared = Prepared(code.preparations)

    @cached_property
    def _linked(self) -> LinkedTable:
        return LinkedTable(self.code.table)

    @cached_property
    def _leasing(self) -> _Leasing:
        shared = self.code.small_state if len(self.code.small_state) > 1 else []
        own = sorted(set(range(len(self._blocks))).difference(shared))
        *starts, end = accumulate((round_up(self._blocks[i][0], LINE) for i in shared), initial=0)
        places = {i: (k, 0) for k, i in enumerate(own)}
        places |= {i: (len(own), start) for i, start in zip(shared, starts, strict=True)}
        return _Leasing(
            [self._blocks[i] for i in own] + ([(end, 2)] if shared else []),
            [places[i] for i in range(len(self._blocks))],
            [(*places[i], form) for i, form in self._outputs],
        )

    def saved(self) -> Saved | None:
        is_plain = all(table.is_plain for table in self.code.tables)
        return Saved(self.code, len(self._refusals)) if is_plain else None

    def _prepare(self, inputs: Sequence[Value]) -> tuple["array[int]", list[Leased], Kept]:
        """The table of bases, the outputs and flags that a run will fill, and what must live until then."""
        addresses = [value.address or address_of(value) for value in inputs]
        prepared = self._prepared.arrays(inputs)
        wanted, places, homes = self._leasing
        leases = [Lease(shelf_for(size, alike)) for size, alike in wanted]
        addresses += prepared.addresses
        addresses += [leases[k].block[0] + start for k, start in places]
        return self._linked.bases(addresses), [Leased(leases[k], form, start) for k, start, form in homes], prepared

    def run(self, inputs: Sequence[Value]) -> list[Leased]:
        bases, outputs, _prepared = self._prepare(inputs)
        self._linked.run(bases)
        return self._checked(outputs, lambda: inputs) if self._refusals else outputs

    def _checked(self, outputs: list[V], inputs: Callable[[], Sequence[Value]]) -> list[V]:
        """The outputs without the flags at their end, unless one of those is set."""
        count = len(outputs) - len(self._refusals)
        for refuse, failed in zip(self._refusals, outputs[count:], strict=True):
            if failed.view() if isinstance(failed, Leased) else failed.data:
                refuse({i: value.frozen() for i, value in enumerate(inputs())})
        return outputs[:count]

    def bind(self, inputs: Sequence[Value], varying: Sequence[int | None]) -> Run:
        """The addresses of the fixed inputs are found once, and so are the prepared arrays unless a weight varies."""
        forms = [form for _, form in self._outputs]
        if len(forms) != len(self._blocks) or not all(form.type.size for form in forms):
            return with_fixed(self.run, inputs, varying)
        fixed: list[Any] = [None if i in varying else value for i, value in enumerate(inputs)]
        places = [(k, i) for k, i in enumerate(varying) if i is not None]
        weights = [(k, i) for k, i in places if i in self._prepared.weights]
        addresses = [x.address or address_of(x) if x and i in self.code.reads else 0 for i, x in enumerate(fixed)]
        prepared = None if weights else self._prepared.arrays(inputs)
        addresses += prepared.addresses if prepared else [0] * len(self.code.preparations)
        known = self._linked.bases(addresses + [0] * len(forms))
        # Other plans find the prepared arrays only for as long as some `Prepared` that names them lives.
        alive = self._prepared, prepared, fixed
        first_slot = self._linked.first_input_slot
        slots = [(k, first_slot + i) for k, i in places]
        makers = [(i - len(forms), array_maker(form, len(forms)), form) for i, form in enumerate(forms)]
        execute = self._linked.run

        def with_given(given: Sequence[Value], places: Sequence[tuple[int, int]]) -> list[Value]:
            values = fixed.copy()
            for k, i in places:
                values[i] = given[k].frozen()
            return values

        def run(given: Sequence[Value], alive: object = alive) -> list[Value]:
            bases = known[:]
            if weights:  # as in the body of a loop
                kept = self._prepared.arrays(with_given(given, weights))
                for slot, address in enumerate(kept.addresses, first_slot + len(fixed)):
                    bases[slot] = address
            for k, slot in slots:
                bases[slot] = given[k].address or address_of(given[k])
            outputs: list[Value] = []
            for slot, make, form in makers:
                y = make()
                bases[slot] = array_address(y)
                outputs.append(Writable(y, form))
            execute(bases)
            return outputs

        def run_and_check(given: Sequence[Value]) -> list[Value]:
            return self._checked(run(given), partial(with_given, given, places))

        return run_and_check if self._refusals else run
