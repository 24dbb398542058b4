"""Where a stage's results go: its formula, with the addresses of the arrays that it reads and writes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from minifw.codegen.kernel import ARENA_SLOT, Address, Buffer
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int
from minifw.compiler.ir.formula import Formula, Instruction
from minifw.compiler.ir.walks import Dims, ReducedAxes, in_order
from minifw.tensor_types import DType


class Arrays(NamedTuple):
    """The arguments of a formula in a launch."""

    operands: Sequence[Pointer]
    parameters: Sequence[float]
    stores: Sequence[Pointer]
    partials: Sequence[Pointer] = ()
    """For each reduction, a row for each part of the work. Every element belongs to one task."""

    def moved(self, offsets: Sequence[Int]) -> "Arrays":
        """With an offset for each operand, and then each store."""
        pointers = [pointer + offset for pointer, offset in zip([*self.operands, *self.stores], offsets, strict=False)]
        return self._replace(operands=pointers[: len(self.operands)], stores=pointers[len(self.operands) :])

    def at_part(self, part: Int, columns: Int) -> "Arrays":
        return self._replace(partials=[partial + part * columns for partial in self.partials])


@dataclass(eq=False, slots=True)
class Sink:
    formula: Formula = Formula()  # noqa: RUF009, it is a tuple
    size: int = 0
    """The positions at which the formula is evaluated."""
    walks: Sequence[Dims] = ()
    """Through each operand, and then each store."""
    operands: Sequence[Address] = ()
    parameters: Sequence[float] = ()
    stores: Sequence[Address] = ()
    reduced: ReducedAxes | None = None
    """All the formula's reductions have the same axes."""
    totals: Sequence[Address] = ()
    partials: Sequence[Address] = ()
    """What the launches so far leave of each reduction, as (outer, parts, inner)."""
    temporaries: list[Buffer] = field(default_factory=list)
    """In the arena, from the stage's first launch to its last."""

    @classmethod
    def storing(cls, to: Address, size: int) -> Self:
        """It stores a kernel's result as it is."""
        formula = Formula((Instruction("kernel", (), to.dtype),), stores=(0,))
        return cls(formula, size, [in_order(size)], stores=[to])

    @property
    def reduces(self) -> bool:
        return self.reduced is not None

    @property
    def target(self) -> Address:
        """The one store of a kernel that takes no epilogue."""
        [target] = self.stores
        return target

    @property
    def arrays(self) -> Arrays:
        return Arrays(self.operands, self.parameters, self.stores, self.partials)

    def temporary(self, dtype: DType, size: int) -> Address:
        self.temporaries.append(Buffer(size * dtype.itemsize, ARENA_SLOT))
        return self.temporaries[-1].pointer(dtype)

    def with_partials(self, size: int) -> Arrays:
        """The arrays, with `size` elements for the partial results of each reduction. A single part is the total."""
        is_single = self.reduced is None or size == self.reduced.outer * self.reduced.inner
        self.partials = self.totals if is_single else [self.temporary(total.dtype, size) for total in self.totals]
        return self.arrays

    def of_partials(self) -> "Sink | None":
        """The sink of the loop that reduces the partial results, unless they are the totals already."""
        if self.reduced is None or self.partials is self.totals:
            return None
        outer, _, inner = self.reduced
        size = self.partials[0].buffer.nbytes // self.partials[0].dtype.itemsize
        reads = tuple(Instruction("operand", (i,), partial.dtype) for i, partial in enumerate(self.partials))
        reductions = tuple((combiner, i) for i, (combiner, _) in enumerate(self.formula.reductions))
        return Sink(
            Formula(reads, reductions=reductions),
            size,
            walks=[in_order(size)] * len(reads),
            operands=self.partials,
            reduced=ReducedAxes(outer, size // (outer * inner), inner),
            totals=self.totals,
            temporaries=self.temporaries,
        )
