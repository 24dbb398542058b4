"""What the runtime asks of a back end, and what it gets back."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from minifw.backends.stage_info import StageInfo
from minifw.backends.values import Form, Value
from minifw.compiler.rounding import power_of_two_above
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.ragged import RaggedPrimitive
from minifw.tensor_types import Array, ArrayModule, TensorType

if TYPE_CHECKING:  # the compiler is loaded only by programs that need it
    from minifw.compiler.ir.expressions import Expr, Input
    from minifw.compiler.trace.tape import Lowering

F = TypeVar("F", bound=Callable[..., Any])

Run = Callable[[Sequence[Value]], Sequence[Value]]


def with_fixed(run: Run, inputs: Sequence[Value], varying: Sequence[int | None]) -> Run:
    """`run` as a function of only the inputs at `varying`. Where that has None, the function ignores an argument."""
    fixed: list[Any] = [None if i in varying else value for i, value in enumerate(inputs)]

    def bound(given: Sequence[Value]) -> Sequence[Value]:
        values = fixed.copy()
        for i, value in zip(varying, given, strict=True):
            if i is not None:
                values[i] = value.frozen()
        return run(values)

    return bound


Refuse = Callable[[Mapping[int, Value]], NoReturn]


class Saved(NamedTuple):
    """An executable as plain data, from which its back end can restore it in another process."""

    code: Any
    checks: int


class Runner(Protocol):
    """A function from values to values. It keeps nothing from one run to the next, and threads may share it."""

    @abstractmethod
    def run(self, inputs: Sequence[Value]) -> Sequence[Value]: ...

    def bind(self, inputs: Sequence[Value], varying: Sequence[int | None]) -> Run:
        """`with_fixed`, for which a back end may do once what depends only on the fixed inputs.

        The function may be given `Writable` values, and may return them.
        """
        return with_fixed(self.run, inputs, varying)

    def saved(self) -> Saved | None:
        return None


Report = Callable[[Sequence[Value]], None]
"""It is given all the outputs of a run that is under way."""


class Executable(Runner, Protocol):
    """A runner that can say what it does."""

    @abstractmethod
    def explain(self) -> list[StageInfo]: ...

    @abstractmethod
    def profile(self, inputs: Sequence[Value]) -> tuple[Sequence[Value], list[float]]:
        """Run, and time each stage of `explain`."""

    def run_in_steps(self, inputs: Sequence[Value], steps: Sequence[Sequence[int]], report: Report) -> Sequence[Value]:
        """Run, and `report` for each step in turn, once the outputs at its positions are final and no check can fail.

        It need not report the last steps, or any.
        """
        return self.run(inputs)


class Check(NamedTuple):
    """A rule about the data, which compiled code only notes and does not stop for."""

    failed: "Expr"
    """A float32 that is 1 if the rule is broken."""
    refuse: Refuse
    """Raises the error. It is given, by position, at least the inputs that `failed` follows from."""


class Trace(NamedTuple):
    """What a back end compiles."""

    inputs: Sequence[tuple["Input", Form]]
    outputs: Sequence[tuple["Expr", Form]]
    checks: Sequence[Check] = ()
    state: Sequence[tuple[int, int]] = ()
    """The positions of an output and of the input whose place it takes."""


class Attempt(Protocol):
    """One call of a ragged kernel. It exists before it runs, so that what it will overwrite can be logged first."""

    outputs: list[Value]
    """The kernel overwrites a table itself. That output gets, for each index, the row as it was."""

    @property
    def succeeded(self) -> bool: ...

    def run(self, inputs: Sequence[Value]) -> bool:
        """The inputs are row-major. False if it declines their elements, in which case no table has changed."""


def room_for(count: int) -> int:
    """The power of two up to which one ragged kernel serves, if it was made for so many."""
    return count and power_of_two_above(count)


class RaggedKernel(Protocol):
    """For the types that it was made for, and for those with another number of `ids` that needs the same room."""

    detail: str
    """For `Explain`."""

    def attempt(self, ids: int) -> Attempt: ...

    def serve(self, inputs: Sequence[Value], ids: int) -> list[Value] | None:
        """For a reduction by lengths: `Writable` outputs, or None if it declines the inputs or their layouts."""


class Activation(AbstractContextManager[Any], Protocol):
    """A context that may also decorate a function, which is quicker than entering it in each call."""

    def __call__(self, function: F, /) -> F: ...


class Backend(Protocol):
    """One device."""

    xp: ArrayModule
    algorithms: Collection[str]
    """The names that force one of its kernels."""

    def __hash__(self) -> int: ...

    def activate(self) -> Activation:
        """The context in which `xp` works on this device."""

    def synchronize(self) -> None:
        """Wait for the work that has been started."""

    # Memory

    def adopt(self, array: Array) -> Value:
        """A row-major value on this device, which may share the memory of an array that nobody will change."""

    def upload(self, array: Array) -> Value:
        """A copy. The caller may change a NumPy array at once, and one on this device after `synchronize`."""

    def download(self, value: Value) -> NDArray[np.generic]:
        """A row-major NumPy copy for a user."""

    def borrow(self, given: Any) -> Array:
        """A view in `xp` of another library's DLPack array on this device."""

    def export(self, value: Value) -> Array:
        """A row-major copy in `xp` for a user."""

    def is_unshared(self, value: Value) -> bool:
        """Whether it is row-major, in memory that no other value and no array is known or suspected to use."""

    def writable(self, value: Value) -> Array:
        """The memory of a value that is unshared, or that `upload` made, as an array that can be written."""

    # Compiling

    def lowering(self) -> "Lowering":
        """Its table of kernels for the primitives."""

    def compile(self, trace: Trace) -> Executable: ...

    def ragged_kernel(
        self, primitive: RaggedPrimitive, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
    ) -> RaggedKernel | str:
        """For blobs that pass the operator's shape rule and are not empty. Or else what it has no kernel for."""

    def call(self, primitive: Primitive[...], *args: Any) -> Array:
        """A primitive on real arrays: by a kernel that needs no plan if there is one, or else by its definition."""
