"""A stage: the expressions that are computed together, with no whole array stored between them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from minifw.codegen.kernel import Address, Buffer
from minifw.compiler.ir.expressions import Expr, Head, KernelCall, Looped, View
from minifw.compiler.ir.kernel import Banding, Kernel, Reach
from minifw.compiler.ir.printing import Names, line_of
from minifw.compiler.ir.sink import Sink
from minifw.compiler.ir.walks import Dims
from minifw.system.locks import cached_property


class Slice(NamedTuple):
    """One of so many equal `parts` of the batch. The `inner` arrays exist only a slice at a time."""

    number: int = 0
    parts: int = 1
    inner: Collection[Expr] = ()

    def offset(self, dims: Dims) -> int:
        """Where this slice starts in a walk, whose outermost dimension includes the batch."""
        if not self.number:
            return 0
        extent, stride = dims[0]
        return self.number * (extent // self.parts) * stride


WHOLE_BATCH = Slice()


class Phases(NamedTuple):
    """Stages over the same `rows`, which take a band of them in turn.

    What they store, but their stage does not, exists only a band at a time.
    """

    stages: Sequence["Stage"]
    rows: int
    period: int
    """No band crosses a multiple of it."""
    height: int
    """Of a band at most, but that the last of a period also takes what is less than a `step`."""
    step: int = 1
    reach: Reach | None = None
    """If the first stage computes the lines under the second one's windows."""

    @property
    def longest(self) -> int:
        return min(self.height + self.step - 1, self.period)

    def rows_of(self, stage: "Stage") -> tuple[int, int]:
        """In which a phase's result lies, and how many of them are needed at a time."""
        if self.reach is None or stage is not self.stages[0]:
            return self.rows, self.longest
        outputs, inputs, stride, _, extent = self.reach
        return self.rows // outputs * inputs, (self.longest - 1) * stride + extent


@dataclass(eq=False, repr=False)
class Stage:
    """One loop over `size` positions, a head with its epilogue, or phases. Each pass fills in its own fields."""

    # From fusion
    head: Head | None
    size: int
    terms: dict[Expr, None]
    """The expressions that it evaluates, each after its arguments."""
    stores: list[Expr]
    """Those of them that later stages, or the caller, read."""

    # From joining phases
    phases: Phases | None = None

    # From slicing
    part: Slice = WHOLE_BATCH
    slice_of: "Stage | None" = None

    # From addressing
    inputs: Sequence[Address] = ()
    """The arguments of the head."""
    sink: Sink = field(default_factory=Sink)
    in_place: Sequence[tuple[Buffer, Buffer]] = ()
    """Pairs of a store and an operand that is read only at the position being written, so they may share memory."""

    @classmethod
    def of_one(cls, expr: Looped | Head) -> Self:
        """It computes and stores one expression."""
        return cls(expr if isinstance(expr, Head) else None, expr.size, {expr: None}, [expr])

    @classmethod
    def of_phases(cls, phases: Phases) -> Self:
        """It stores what the last of them does."""
        terms = {term: None for stage in phases.stages for term in stage.terms}
        return cls(None, max(stage.size for stage in phases.stages), terms, phases.stages[-1].stores, phases)

    @property
    def kernel(self) -> Kernel | None:
        return self.head.kernel if isinstance(self.head, KernelCall) else None

    @cached_property
    def banding(self) -> Banding | None:
        return self.kernel.banding if self.kernel else None

    @property
    def whole(self) -> "Stage":
        """The stage for all the batch."""
        return self.slice_of or self

    @property
    def loops(self) -> Sequence["Stage"]:
        """Its phases, or itself."""
        return self.phases.stages if self.phases else (self,)

    @cached_property
    def reads(self) -> list[View]:
        """Of the expressions that it does not compute at the very position where it needs them."""
        if self.phases:
            return [view for phase in self.phases.stages for view in phase.reads]
        terms = self.terms
        return [arg for term in terms for arg in term.args if arg.expr not in terms or not arg.is_whole]

    @property
    def buffers_read(self) -> list[Buffer]:
        return [x.buffer for loop in self.loops for x in (*loop.inputs, *loop.sink.operands)]

    @property
    def buffers_written(self) -> list[Buffer]:
        """Without a thread's scratch memory."""
        written = [x.buffer for loop in self.loops for x in (*loop.sink.stores, *loop.sink.totals)]
        return [buffer for buffer in written if not buffer.per_thread] + [
            buffer for loop in self.loops for buffer in loop.sink.temporaries
        ]

    def listing(self, names: Names) -> str:
        """As text. Stages that are shown with the same `names` call an expression by the same number."""
        lines = []
        for number, loop in enumerate(self.loops, 1):
            lines += [f"  phase {number}"] if self.phases else []
            lines += [f"    {line_of(term, names)}" for term in loop.terms]
        stores = ", ".join(names[expr] for expr in self.stores)
        part = f", slice {self.part.number + 1} of {self.part.parts}" if self.slice_of else ""
        return "\n".join([f"stage over {self.size} positions{part}, stores {stores}", *lines])

    def __repr__(self) -> str:
        return self.listing(Names())


def last_readers(stages: Sequence[Stage]) -> dict[Expr, int]:
    """For each expression that is read, the position of the last stage that reads it."""
    return {view.expr: i for i, stage in enumerate(stages) for view in stage.reads}
