"""A stage: the expressions that are computed together, with no array stored between them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from minifw.codegen.kernel import Address, Buffer
from minifw.compiler.ir.expressions import Expr, Head, Looped, View
from minifw.compiler.ir.printing import Names, line_of
from minifw.compiler.ir.sink import Sink
from minifw.compiler.ir.walks import Dims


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


@dataclass(eq=False, repr=False)
class Stage:
    """One loop over `size` positions, or a head with its epilogue. Each pass fills in its own fields."""

    # From fusion
    head: Head | None
    size: int
    terms: dict[Expr, None]
    """The expressions that it evaluates, each after its arguments."""
    stores: list[Expr]
    """Those of them that later stages, or the caller, read."""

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

    @property
    def whole(self) -> "Stage":
        """The stage for all the batch."""
        return self.slice_of or self

    def reads(self) -> list[View]:
        """Of the expressions that come from outside it."""
        terms = self.terms
        return [arg for term in terms for arg in term.args if arg.expr not in terms or not arg.is_whole]

    @property
    def buffers_read(self) -> list[Buffer]:
        return [x.buffer for x in (*self.inputs, *self.sink.operands)]

    @property
    def buffers_written(self) -> list[Buffer]:
        return [x.buffer for x in (*self.sink.stores, *self.sink.totals)] + self.sink.temporaries

    def listing(self, names: Names) -> str:
        """As text. Stages that are shown with the same `names` call an expression by the same number."""
        lines = [f"    {line_of(term, names)}" for term in self.terms]
        stores = ", ".join(names[expr] for expr in self.stores)
        part = f", slice {self.part.number + 1} of {self.part.parts}" if self.slice_of else ""
        return "\n".join([f"stage over {self.size} positions{part}, stores {stores}", *lines])

    def __repr__(self) -> str:
        return self.listing(Names())
