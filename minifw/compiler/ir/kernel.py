"""What every kernel of every back end states about itself. The passes know a kernel by nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minifw.codegen.kernel import Address, Callback, Launch
from minifw.compiler.ir.sink import Sink


class Summary(NamedTuple):
    """What `Explain` says of a kernel."""

    algorithm: str
    detail: str = ""
    work: int = 0
    """Arithmetic operations by the definition, with a multiply-add as two."""
    layout: str = ""


class Rows(NamedTuple):
    """How a kernel hands its result to an epilogue: as rows of so many `columns`."""

    columns: int
    reduces: bool = False
    """The epilogue may reduce over the rows."""
    cuts: tuple[int, ...] = ()
    """Where the epilogue's walks may turn, besides at the end of a row."""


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
