"""A loop over time in native code. Its step is traced and compiled like any other function.

The step's launches take turns for as many rounds as there are rows, and each round moves their pointers on by a row.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from operator import attrgetter
from typing import Any, NamedTuple

from minifw.backends.cpu.loops.fused import loop_launch
from minifw.backends.cpu.nesting import nested_launches
from minifw.codegen.dots import Dot
from minifw.codegen.kernel import Address, Code, Launch, kernel, task_index
from minifw.codegen.values import Int
from minifw.compiler.ir.expressions import Constant, Expr, Input, KernelCall, Place, copy_of, reachable
from minifw.compiler.ir.formula import Formula, Instruction
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.ir.walks import in_order
from minifw.compiler.trace.primitives.recurrence import Step
from minifw.compiler.trace.symbolic import Symbolic
from minifw.compiler.trace.tape import Untraceable
from minifw.compiler.trace.tracer import Tracer

MAX_STEPS = 1 << 20
"""Each has its rows in the table of launches."""


class _Home(NamedTuple):
    """Where one of the step's arrays lies in the first round, and by how many bytes it moves in each."""

    start: Address
    stride: int = 0


@kernel
def _in_round(code: Code, *, leaves: Sequence[Any], strides: Sequence[Int | None], tasks: Int) -> None:
    done = task_index() // tasks
    moved = [x if stride is None else x + done * stride for x, stride in zip(leaves, strides, strict=True)]
    Launch(*code, moved).call(task_index() % tasks)


def _repeated(launch: Launch, homes: Sequence[_Home | None], rounds: int) -> Launch:
    """`homes` has that of each of its leaves which points into one."""
    strides = [home.stride // x.dtype.itemsize if home else None for x, home in zip(launch.leaves, homes, strict=True)]
    outer = _in_round(launch.code, leaves=launch.leaves, strides=strides, tasks=launch.tasks)
    return replace(outer.over(launch.tasks, launch.cycles), rounds=rounds)


def _copy(source: Address, to: Address, size: int) -> Launch:
    formula = Formula((Instruction("operand", (0,), to.dtype),), stores=(0,))
    return loop_launch(Sink(formula, size, [in_order(size)] * 2, operands=[source], stores=[to]))


@dataclass(frozen=True)
class Recurrence(Kernel):
    """Its inputs are the first states, the sequences, and what the step reads besides.

    It gives `length + 1` rows for each of the step's results in turn. A state's extra one is where the steps begin.
    """

    states: Sequence[Input] = field(compare=False)
    sequences: Sequence[Input] = field(compare=False)
    invariants: Sequence[Expr] = field(compare=False)
    results: Sequence[Expr] = field(compare=False)
    length: int
    backwards: bool
    structure: Hashable = field(repr=False)
    """Of the step, so that a gradient which traces the loop again shares the forward pass's."""

    @property
    def summary(self) -> Summary:
        inside = reachable(self.results, self.invariants.__contains__)
        calls = [expr for expr in inside if isinstance(expr, KernelCall) and expr not in self.invariants]
        step = [call.kernel.summary for call in calls]
        dot = max(step, key=attrgetter("work")).dot if step else Dot.PLAIN
        return Summary("DIRECT", f"{self.length} steps", self.length * sum(each.work for each in step), dot=dot)

    @property
    def starts(self) -> list[int]:
        """Of each result's rows, and lastly their end."""
        return list(accumulate(((self.length + 1) * y.size for y in self.results), initial=0))

    def _walk(self, rows: Address, row: Expr, first: int) -> _Home:
        return _Home(rows + first * row.size, -row.nbytes if self.backwards else row.nbytes)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        histories = [(sink.target + start, y) for start, y in zip(self.starts, self.results, strict=False)]
        before = [self._walk(*pair, self.length if self.backwards else 0) for pair in histories[: len(self.states)]]
        after = [self._walk(*pair, self.length - 1 if self.backwards else 1) for pair in histories]
        rest = iter(inputs[len(self.states) :])
        rows = [self._walk(next(rest), row, self.length - 1 if self.backwards else 0) for row in self.sequences]
        homes = [*before, *rows, *map(_Home, rest), *after]
        for first, home, state in zip(inputs, before, self.states, strict=False):
            yield _copy(first, home.start, state.size)
        given = [*self.states, *self.sequences, *self.invariants]
        for launch, numbers in nested_launches(given, self.results, [home.start for home in homes], sink):
            yield _repeated(launch, [None if i is None else homes[i] for i in numbers], self.length)


def _separated(outputs: Sequence[Symbolic], given: Collection[Expr]) -> tuple[list[Expr], list[Expr]]:
    """What the step reads that is the same in every round, and an expression of its own for each result."""
    roots = [y.dense().expr for y in outputs]
    first_serial = min(x.serial for x in given)
    varying = set(given)
    for expr in reachable(roots, lambda expr: expr.serial < first_serial):
        if any(arg.expr in varying for arg in expr.args):
            varying.add(expr)
    results: list[Expr] = []
    for root in roots:
        is_own = root in varying and root not in given and root not in results
        results.append(root if is_own else copy_of(root.whole))
    # A concatenation's parts are written where it lies, so they stay with it.
    read = reachable(results, lambda expr: expr not in varying and expr not in results and not isinstance(expr, Place))
    outside = [expr for expr in read if expr not in varying and expr not in results]
    return [expr for expr in outside if not isinstance(expr, Constant | Place)], results


def _structure(given: Sequence[Expr], results: Sequence[Expr]) -> Hashable:
    """What leads from some expressions to others. In place of each stands its number, as a search finds it."""
    found = [*given, *results]
    numbers = {expr: i for i, expr in enumerate(found)}
    lines: list[object] = [(expr.size, expr.dtype) for expr in given]
    for expr in islice(found, len(given), None):
        for arg in expr.args:
            if arg.expr not in numbers:
                numbers[arg.expr] = len(found)
                found.append(arg.expr)
        args = tuple((numbers[arg.expr], arg.dims, arg.offset) for arg in expr.args)
        lines.append((type(expr), expr.settings, args, expr.size, expr.dtype))
    return tuple(lines)


def lower_recurrence(
    step: Step, first: Sequence[Symbolic], sequences: Sequence[Symbolic], backwards: bool
) -> list[Symbolic]:
    tape = first[0].tape
    if (length := len(sequences[0])) > MAX_STEPS:
        raise Untraceable(f"more than {MAX_STEPS} steps")
    if tape.hints.is_repeated:  # a launch has only one number of rounds
        raise Untraceable("a loop over time within another")
    states = [Input(x.size, x.dtype) for x in first]
    rows = [Input(x.size // length, x.dtype) for x in sequences]
    check_count = len(tape.checks)
    tape.hints = (hints := tape.hints)._replace(is_repeated=True)
    try:
        outputs = step(
            Tracer(tape),
            [Symbolic(tape, state, x.shape) for state, x in zip(states, first, strict=True)],
            [Symbolic(tape, row, x.shape[1:]) for row, x in zip(rows, sequences, strict=True)],
        )
    finally:
        tape.hints = hints
    if len(tape.checks) > check_count:
        raise Untraceable("a check of data within a loop")
    invariants, results = _separated(outputs, [*states, *rows])
    structure = len(states), len(rows), len(results), _structure([*states, *rows, *invariants], results)
    loop = Recurrence(states, rows, invariants, results, length, backwards, structure)
    args = [*(x.dense().expr for x in (*first, *sequences)), *invariants]
    call = tape.add(KernelCall(loop, tuple(expr.whole for expr in args), loop.starts[-1], first[0].dtype))
    call.steady = False  # what is prepared is found by its kernel's text, which does not spell out the step
    return [
        Symbolic(tape, call, (length, *x.shape), offset=start + (0 if backwards else x.size))
        for start, x in zip(loop.starts, outputs, strict=False)
    ]
