"""A trace compiled for the CPU, as a function from values to values."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from minifw.backends.cpu.linking import LinkedTable
from minifw.backends.cpu.memory import Lease, Leased, address_of, array_address, array_maker, shelf_for
from minifw.backends.cpu.prepared import Prepared
from minifw.backends.cpu.table import Entry, assemble
from minifw.backends.describing import describe, seconds_by_line
from minifw.backends.interface import Executable, Run, Trace, with_fixed
from minifw.backends.stage_info import StageInfo
from minifw.backends.values import Value, Writable, form_of
from minifw.tensor_types import FLOAT32


class CpuExecutable(Executable):
    def __init__(self, trace: Trace) -> None:
        inputs = [expr for expr, _ in trace.inputs]
        flags = [(check.failed, form_of((), FLOAT32)) for check in trace.checks]
        outputs = [*trace.outputs, *flags]
        results = list(dict.fromkeys(expr for expr, _ in outputs))  # several outputs may be one array
        numbers = {expr: i for i, expr in enumerate(results)}
        self._outputs = [(numbers[expr], form) for expr, form in outputs]
        self._checks = trace.checks
        # The end of a run frees its predecessor's results and inputs at once, and the shelves need room for both.
        alike = Counter(expr.nbytes for expr in (*results, *inputs) if not expr.steady)
        self._blocks = [(expr.nbytes, alike[expr.nbytes]) for expr in results]
        self._prepared = Prepared(inputs, results)
        self._linked = LinkedTable(assemble([*inputs, *self._prepared.exprs], results))

    def run(self, inputs: Sequence[Value], seconds: list[float] | None = None) -> list[Leased]:
        addresses = [value.address or address_of(value) for value in inputs]
        prepared = self._prepared.arrays(inputs, addresses)
        leases = [Lease(shelf_for(size, alike)) for size, alike in self._blocks]
        addresses += prepared.addresses
        addresses += [lease.block[0] for lease in leases]
        self._linked.run(self._linked.bases(addresses), seconds)
        outputs = [Leased(leases[i], form) for i, form in self._outputs]
        return self._checked(outputs, inputs) if self._checks else outputs

    def _checked(self, outputs: list[Leased], inputs: Sequence[Value]) -> list[Leased]:
        """The outputs without the flags at their end, unless one of those is set."""
        count = len(outputs) - len(self._checks)
        for check, failed in zip(self._checks, outputs[count:], strict=True):
            if failed.view():
                check.refuse(dict(enumerate(inputs)))
        return outputs[:count]

    def bind(self, inputs: Sequence[Value], varying: Sequence[int]) -> Run:
        """The addresses of the fixed inputs and of the prepared arrays are found once."""
        forms = [form for _, form in self._outputs]
        are_plain = len(forms) == len(self._blocks) and all(form.type.size and not form.strides for form in forms)
        if self._checks or not are_plain or not set(varying).isdisjoint(self._prepared.weights):
            return with_fixed(self.run, inputs, varying)
        addresses = [value.address or address_of(value) for value in inputs]
        prepared = self._prepared.arrays(inputs, addresses)
        known = self._linked.bases(addresses + prepared.addresses + [0] * len(forms))
        # Other plans find the prepared arrays only for as long as some `Prepared` that names them lives.
        alive = [self._prepared, prepared, *(value for i, value in enumerate(inputs) if i not in varying)]
        slots = [(k, self._linked.first_input_slot + i) for k, i in enumerate(varying)]
        makers = [(i - len(forms), array_maker(form, len(forms)), form) for i, form in enumerate(forms)]
        execute = self._linked.run

        def run(given: Sequence[Value], alive: object = alive) -> list[Value]:
            bases = known[:]
            for k, slot in slots:
                bases[slot] = array_address(given[k].data)
            outputs: list[Value] = []
            for slot, make, form in makers:
                array = make()
                bases[slot] = array_address(array)
                outputs.append(Writable(array, form))
            execute(bases)
            return outputs

        return run

    @cached_property
    def _lines(self) -> list[StageInfo]:
        table = self._linked.table
        launched = [[each for each in entries if isinstance(each, Entry)] for entries in table.entries]
        return describe(table.stages, [[each.function for each in own if each.tasks.start == 0] for own in launched])

    def explain(self) -> list[StageInfo]:
        return self._lines

    def profile(self, inputs: Sequence[Value]) -> tuple[Sequence[Value], list[float]]:
        seconds: list[float] = []
        outputs = self.run(inputs, seconds)
        return outputs, seconds_by_line(self._linked.table.stages, seconds)
