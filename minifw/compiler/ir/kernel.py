"""What every kernel of every back end states about itself. The passes know a kernel by nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minifw.codegen.dots import Dot
from minifw.codegen.kernel import Address, Callback, Launch
from minifw.codegen.values import Size
from minifw.compiler.ir.sink import Sink


class Summary(NamedTuple):
    """What `Explain` says of a kernel."""

    algorithm: str
    detail: str = ""
    work: int = 0
    """Arithmetic operations by the definition, with a multiply-add as two."""
    layout: str = ""
    saving: float = 1
    """The factor by which it has fewer multiplications than the definition."""
    dot: Dot = Dot.PLAIN

    def by(self, dot: Dot) -> "Summary":
        """For a kernel whose work was counted in lanes that hold several terms."""
        return self._replace(work=self.work * dot.terms, dot=dot)


class Rows(NamedTuple):
    """How a kernel hands its result to an epilogue: as rows of so many `columns`."""

    columns: int
    reduces: bool = False
    """The epilogue may reduce over the rows."""
    cuts: tuple[int, ...] = ()
    """Where the epilogue's walks may turn, besides at the end of a row."""


class Reach(NamedTuple):
    """Which of an image's lines of `inputs` each of its lines of `outputs` reads."""

    outputs: Size
    inputs: Size
    stride: Size
    pad: Size
    extent: Size

    @property
    def overlap(self) -> int:
        """The lines that two neighbouring bands both read."""
        return int(max(self.extent - self.stride, 0))


class Banding(NamedTuple):
    """How a kernel runs as a phase: on a band of its `rows`, for which it needs only that band of its first input."""

    rows: int
    step: int = 1
    """A band starts at a multiple of this within its period, and is no shorter unless the period is."""
    period: int = 0
    """If there is one, no band crosses a multiple of it. A task takes whole periods if it sums over the rows."""
    reads_in_order: bool = True
    """The rows lie one after another in the first input."""
    sums_rows: bool = False
    """The result is not in these rows. It is a sum over those of each period."""
    reach: Reach | None = None
    """For a kernel whose rows are the lines of images, over which it slides a window."""


class Band(NamedTuple):
    """The first run-time argument of a phase."""

    top: Size
    bottom: Size
    is_first: Size
    """1 unless the same task has just done the band above it, in the same period."""


NO_BAND = Band(0, 0, 0)
"""It holds the place of those that a run gives."""


class Kernel(ABC):
    """One way to compute one primitive, at fixed sizes. Its inputs and its result are dense and row-major.

    It is a frozen dataclass, so that equal kernels on equal inputs are computed once.
    """

    @property
    @abstractmethod
    def summary(self) -> Summary: ...

    @abstractmethod
    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch | Callback]:
        """The work that takes the inputs to the sink. If the sink reduces, it may leave partial results there."""

    @property
    def rows(self) -> Rows | None:
        """None if it takes no epilogue, and only stores its result."""
        return None

    def epilogue_launches(self, sink: Sink) -> Iterator[Launch | Callback]:
        """For a kernel whose rows may be reduced: an epilogue alone, which takes the rows in the kernel's order."""
        raise NotImplementedError

    @property
    def banding(self) -> Banding | None:
        """None if it cannot be a phase."""
        return None

    def phase(self, inputs: Sequence[Address], sink: Sink, longest: int) -> Launch:
        """For a kernel that has a `banding`: its work on one `Band` of at most `longest` rows, as a single task."""
        raise NotImplementedError

    @property
    def moved(self) -> int:
        """If all that it does is to copy elements of its one input, each at most once: how many."""
        return 0

    @property
    def images(self) -> int:
        """Into how many equal regions the result falls, each of which needs only that region of the first input.

        The other inputs are needed whole. 0 if the kernel cannot run on a part.
        """
        return 0

    def on_images(self, count: int) -> "Kernel":
        """For a kernel that has `images`: the kernel for so many of them."""
        raise NotImplementedError
