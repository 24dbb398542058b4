"""Kernel functions: Python functions that write native ones.

Such a function's positional arguments are known as it is written, and each combination of them is compiled once.
Its keyword arguments are passed as it runs: numbers, pointers, and tuples of them.
"""

import hashlib
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, wraps
from typing import Any, NamedTuple, ParamSpec

from minifw import tuning
from minifw.codegen.builder import builder, building
from minifw.codegen.memory import Pointer, pointer_to
from minifw.codegen.target import Target
from minifw.codegen.values import Int, Register, as_register
from minifw.system.locks import cached_property
from minifw.tensor_types import FLOAT64, INT64, UINT8, DType

P = ParamSpec("P")

Callback = Callable[[Sequence[int]], None]
"""Python that takes the place of a launch, such as a call of a library. It is given the run's table of bases."""

ARENA_SLOT = 2
"""In a run's table of bases. The slots before it are the back end's own; data, inputs and outputs follow it."""


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory as a plan sees it: `start` bytes after the address in one `slot` of a run's table of bases."""

    nbytes: int
    slot: int = 0
    start: int = 0
    per_thread: bool = False
    """Scratch memory, whose base is the running thread's own."""

    def pointer(self, dtype: DType, offset: int = 0) -> "Address":
        return Address("", dtype, offset, (), self)


@dataclass(frozen=True, slots=True)
class Address(Pointer):
    """What a plan passes for a pointer."""

    buffer: Buffer = None  # type: ignore[assignment]

    def __add__(self, index: Any) -> "Address":
        return self.buffer.pointer(self.dtype, self.offset + index)

    def view(self, dtype: DType) -> "Address":
        return self.buffer.pointer(dtype, self.offset * self.dtype.itemsize // dtype.itemsize)

    def resolve(self, bases: Sequence[int]) -> int:
        """Where it is in one run."""
        return bases[self.buffer.slot] + self.buffer.start + self.offset * self.dtype.itemsize


class _Leaf(NamedTuple):
    dtype: DType
    kind: str = "number"  # or "pointer", or "scratch"


_INTEGER = _Leaf(INT64)


def _flatten(argument: Any, leaves: list[Any]) -> Hashable:
    """Append the numbers and pointers in `argument` to `leaves`, and return its structure."""
    if isinstance(argument, (tuple, list)):
        structure: list[Hashable] = [tuple if type(argument) is list else type(argument)]
        for item in argument:
            if type(item) is int:  # most are, and planning flattens thousands
                leaves.append(item)
                structure.append(_INTEGER)
            else:
                structure.append(_flatten(item, leaves))
        return tuple(structure)
    if argument is None:
        return None
    leaves.append(argument)
    if isinstance(argument, Pointer):
        is_scratch = type(argument) is Address and argument.buffer.per_thread
        return _Leaf(argument.dtype, "scratch" if is_scratch else "pointer")
    if isinstance(argument, Register):
        return _Leaf(argument.dtype)
    return _Leaf(FLOAT64) if isinstance(argument, float) else _INTEGER


def _rebuild(structure: Any, leaf: Callable[[_Leaf], Any]) -> Any:
    if structure is None or isinstance(structure, _Leaf):
        return structure and leaf(structure)
    items = [_rebuild(item, leaf) for item in structure[1:]]
    return tuple(items) if structure[0] is tuple else structure[0](*items)


def task_index() -> Register:
    """Which of a launch's tasks this is."""
    return Register(builder().task)


@dataclass(frozen=True)
class Function:
    symbol: str
    text: str
    """An LLVM module."""
    callees: tuple["Function", ...]
    target: Target

    @cached_property
    def symbols(self) -> list[str]:
        """Of all that it calls, each after its own callees, and lastly its own."""
        return [*(symbol for callee in self.callees for symbol in callee.symbols), self.symbol]


@lru_cache(maxsize=tuning.REMEMBERED_DETAILS)
def _write(body: Callable[..., None], static: tuple[Any, ...], structure: Any, entry: bool, target: Target) -> Function:
    """An entry reads its arguments from the words that `Launch.words` gives. Any other function has parameters."""
    parameters = ["i64 %task", *(["ptr %words", "ptr %bases", "ptr %scratch"] if entry else [])]
    positions = iter(range(1 << 30))

    def receive(dtype: DType = INT64) -> Register:
        if entry:
            return (Pointer("%words", dtype) + next(positions)).load()
        parameters.append(str(value := Register(f"%p{next(positions)}", dtype)))
        return value

    def leaf(kind: _Leaf) -> Register | Pointer:
        if kind.kind == "number":
            return receive(kind.dtype)
        if not entry:
            parameters.append(f"ptr {(name := f'%p{next(positions)}')}")
            return Pointer(name, kind.dtype, 0, (receive(), receive()) if target.checked else ())
        slot = receive()
        base = Pointer("%scratch", UINT8)
        if kind.kind == "pointer":
            base = pointer_to((Pointer("%bases", INT64) + slot).load(), UINT8)
        start = (base + receive()).ref
        address = Register(builder().pure(f"ptrtoint ptr {base.ref} to i64"))
        return Pointer(start, kind.dtype, 0, (address + receive(), address + receive()) if target.checked else ())

    with building(target) as b:
        body(*static, **{name: _rebuild(item, leaf) for name, item in structure})
    text = "\n".join([*b.declarations, b.function(f"void @SELF({', '.join(parameters)})"), _ATTRIBUTES])
    symbol = f"{body.__name__}_{hashlib.sha256(f'{target.description} {text}'.encode()).hexdigest()[:32]}"
    return Function(symbol, text.replace("@SELF", "@" + symbol), tuple(b.callees.values()), target)


_ATTRIBUTES = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'


Structure = tuple[tuple[str, Hashable], ...]
Code = tuple[Callable[..., None], tuple[Any, ...], Structure]
"""All of a launch that its function depends on. A kernel that runs other launches takes theirs as it is written."""


@dataclass(slots=True)
class Launch:
    """A kernel function with its arguments, to be run once for each of `tasks` tasks."""

    body: Callable[..., None]
    static: tuple[Any, ...]
    structure: Structure
    leaves: list[Any]
    tasks: int = 1
    cycles: float = 0
    """A rough estimate for all the tasks on one core of a CPU."""
    rounds: int = 1
    """Consecutive launches with several rounds take turns. In each round the tasks go on counting from the last."""
    is_piece: bool = False
    """Consecutive pieces of a stage write different parts of its arrays, so they may run at the same time."""

    @property
    def code(self) -> Code:
        return self.body, self.static, self.structure

    def over(self, tasks: int, cycles: float = 0) -> "Launch":
        return Launch(self.body, self.static, self.structure, self.leaves, tasks, cycles)

    def as_piece(self) -> "Launch":
        return replace(self, is_piece=True)

    def call(self, task: Int | None = None) -> None:
        """Call it from the kernel that is being written. It is compiled apart, and shared by all its callers."""
        b = builder()
        function = self.function(b.target)
        b.callees[function.symbol] = function
        arguments = [as_register(task_index() if task is None else task).typed]
        for x in self.leaves:
            if isinstance(x, Pointer):
                arguments += [("ptr", x.ref), *(bound.typed for bound in x.bounds)]
            else:
                arguments.append(as_register(x, FLOAT64 if isinstance(x, float) else INT64).typed)
        b.do(b.call("void", function.symbol, *arguments))

    def inline(self, task: Register) -> None:
        """Write its body into the kernel that is being written."""
        b = builder()
        leaves = iter(self.leaves)
        outer, b.task = b.task, task.ref
        self.body(*self.static, **{name: _rebuild(item, lambda _: next(leaves)) for name, item in self.structure})
        b.task = outer

    def function(self, target: Target) -> Function:
        """The function `void (task, *leaves)`."""
        return _write(self.body, self.static, self.structure, False, target)

    def entry(self, target: Target) -> Function:
        """The function `void (task, words, bases, scratch)`."""
        return _write(self.body, self.static, self.structure, True, target)

    def words(self, checked: bool) -> list[int]:
        words = []
        for x in self.leaves:
            if type(x) is int:
                words.append(x)
            elif isinstance(x, Address):
                buffer = x.buffer
                words += buffer.slot, buffer.start + x.offset * x.dtype.itemsize
                if checked:
                    words += buffer.start, buffer.start + buffer.nbytes
            else:
                words.append(struct.unpack("q", struct.pack("d", x))[0] if isinstance(x, float) else x)
        return words


def kernel(body: Callable[P, None]) -> Callable[P, Launch]:
    @wraps(body)
    def bind(*static: P.args, **dynamic: P.kwargs) -> Launch:
        leaves: list[Any] = []
        return Launch(body, static, tuple((name, _flatten(x, leaves)) for name, x in dynamic.items()), leaves)

    return bind
