"""From a trace to an executable."""

import hashlib
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from minifw import tuning
from minifw.backends.cpu.code import Code, Entry, Preparation, Table
from minifw.backends.cpu.executable import CpuExecutable
from minifw.backends.cpu.linking import LinkedTable
from minifw.backends.cpu.memory import Leased
from minifw.backends.cpu.prepared import known_table
from minifw.backends.cpu.sharing import TableRows
from minifw.backends.cpu.table import Assembled, assemble
from minifw.backends.describing import describe, seconds_by_line
from minifw.backends.interface import Executable, Report, Trace
from minifw.backends.stage_info import StageInfo
from minifw.backends.values import Value, form_of
from minifw.codegen import compiler, target
from minifw.codegen.kernel import Callback
from minifw.compiler.ir.expressions import Expr, Input, KernelCall, is_copy, reachable
from minifw.compiler.ir.walks import in_order, merged
from minifw.system.locks import cached_property
from minifw.tensor_types import FLOAT32

_kernel_text = lru_cache(maxsize=tuning.REMEMBERED_LAYERS)(repr)


def _loaded(inputs: Sequence[Expr], outputs: Sequence[Expr], hosts: Collection[int] = ()) -> Assembled:
    assembled = assemble(inputs, outputs, hosts)
    for functions in assembled.functions:
        for function in functions:
            compiler.address_of(function)
    return assembled


def _digest(terms: Sequence[Expr]) -> bytes:
    """Of how the last of the terms follows from the inputs among them."""
    numbers = {term: i for i, term in enumerate(terms)}
    described = []
    for term in terms:
        settings = _kernel_text(term.kernel) if isinstance(term, KernelCall) else term.settings
        args = [(numbers[arg.expr], arg.dims, arg.offset) for arg in term.args]
        described.append((type(term).__name__, term.size, term.dtype.str, settings, args))
    processor = target.current()
    return hashlib.sha256(f"{processor.description} {processor.checked} {described}".encode()).digest()


def _rearranges(term: Expr) -> bool:
    """Whether it has each element of its one argument once."""
    if len(term.args) != 1 or term.dtype != FLOAT32 or term.args[0].expr.dtype != FLOAT32:
        return False
    [view] = term.args
    if isinstance(term, KernelCall):
        return term.kernel.moved == view.expr.size
    return is_copy(term) and merged(sorted(view.dims, key=lambda dim: -dim[1])) == in_order(view.expr.size)


def _preparations(exprs: Iterable[Expr], inputs: Sequence[Expr]) -> Iterator[Preparation]:
    positions = {expr: i for i, expr in enumerate(inputs)}
    tables: dict[bytes, Table] = {}
    for expr in exprs:
        terms = reachable([expr])
        sources = [term for term in terms if isinstance(term, Input)]
        if (digest := _digest(terms)) not in tables:
            tables[digest] = known_table(digest) or _loaded(sources, [expr]).table
        is_rearrangement = all(map(_rearranges, terms[1:]))
        yield Preparation(digest, [positions[x] for x in sources], expr.nbytes, tables[digest], is_rearrangement)


class CompiledTrace(CpuExecutable, Executable):
    """It still has its stages, to explain and to time."""

    def __init__(self, trace: Trace, hosts: Collection[int] = ()) -> None:
        """`hosts` are as for `staged`, if all its outputs differ."""
        inputs = [expr for expr, _ in trace.inputs]
        self._input_count = len(inputs)
        flags = [(check.failed, form_of((), FLOAT32)) for check in trace.checks]
        outputs = [*trace.outputs, *flags]
        results = list(dict.fromkeys(expr for expr, _ in outputs))  # several outputs may be one array
        numbers = {expr: i for i, expr in enumerate(results)}
        # The end of a run frees its predecessor's results and inputs at once, and the shelves need room for both.
        alike = Counter(expr.nbytes for expr in (*results, *inputs) if not expr.steady)
        outermost = reachable(results, lambda expr: expr.is_prepared)
        prepared = [expr for expr in outermost if expr.is_prepared and not isinstance(expr, Input)]
        read = set(outermost)
        self.assembled = _loaded([*inputs, *prepared], results, hosts)
        state = (outputs[i][0] for i, _ in trace.state)
        code = Code(
            self.assembled.table,
            frozenset(i for i, expr in enumerate(inputs) if expr in read),
            list(_preparations(prepared, inputs)),
            [(expr.nbytes, alike[expr.nbytes]) for expr in results],
            [(numbers[expr], form.type.shape, form.type.dtype.str, form.strides) for expr, form in outputs],
            sorted({numbers[expr] for expr in state if expr.nbytes <= tuning.SMALL_STATE_BYTES}),
        )
        super().__init__(code, [check.refuse for check in trace.checks])

    @cached_property
    def _lines(self) -> list[StageInfo]:
        return describe(self.assembled.stages, self.assembled.functions)

    def explain(self) -> list[StageInfo]:
        return self._lines

    @cached_property
    def _apart(self) -> LinkedTable:
        """With each launch in a wave of its own."""
        table = self.code.table
        entries = [x._replace(together=int(x.stop - x.first > 1)) if isinstance(x, Entry) else x for x in table.entries]
        return LinkedTable(table._replace(entries=entries))

    def _timed(self, seconds: list[float]) -> Iterator[TableRows | Callback]:
        """The calls of each stage apart. Its time is taken when the caller comes back for more."""
        stretches = []
        first = 0
        for stage, entries in groupby(self.assembled.owners):
            stop = first + len(list(entries))
            stretches.append((stage, list(self._apart.joined_calls(first, stop))))
            first = stop
        for stage, calls in stretches:
            start = time.perf_counter()
            yield from calls
            seconds[stage] += time.perf_counter() - start

    def profile(self, inputs: Sequence[Value]) -> tuple[Sequence[Value], list[float]]:
        bases, outputs, _prepared = self._prepare(inputs)
        seconds = [0.0] * len(self.assembled.stages)
        self._linked.run(bases, self._timed(seconds))
        return self._checked(outputs, lambda: inputs), seconds_by_line(self.assembled.stages, seconds)

    @cached_property
    def _final_at(self) -> list[int]:
        """For each output and flag, the end of the last wave that writes it."""
        entries = self.code.table.entries
        ends: dict[int, int] = {}
        wave_end = 0
        for number, (entry, owner) in enumerate(zip(entries, self.assembled.owners, strict=True)):
            wave_end = max(wave_end, number + (entry.together or 1 if isinstance(entry, Entry) else 1))
            ends.update((buffer.slot, wave_end) for buffer in self.assembled.stages[owner].buffers_written)
        first_slot = self._linked.first_input_slot + self._input_count + len(self.code.preparations)
        return [ends.get(first_slot + block, 0) for block, _ in self._outputs]

    def _reporting(
        self, outputs: list[Leased], steps: Sequence[Sequence[int]], report: Report
    ) -> Iterator[TableRows | Callback]:
        flags = range(len(outputs) - len(self._refusals), len(outputs))
        done = 0
        for step in steps:
            due = max([done, *(self._final_at[i] for i in (*step, *flags))])
            yield from self._linked.joined_calls(done, due)
            done = due
            if any(outputs[i].view() for i in flags):
                break
            report(outputs)
        yield from self._linked.joined_calls(done, len(self.code.table.entries))

    def run_in_steps(self, inputs: Sequence[Value], steps: Sequence[Sequence[int]], report: Report) -> Sequence[Value]:
        bases, outputs, _prepared = self._prepare(inputs)
        self._linked.run(bases, self._reporting(outputs, steps, report))
        return self._checked(outputs, lambda: inputs)
