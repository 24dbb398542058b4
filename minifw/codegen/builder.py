"""The text of the LLVM function that is being written. Everything in the kernel language appends to it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, pairwise
from typing import Any, TypeVar

from minifw.codegen.target import Target

T = TypeVar("T")


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, None] = {}
        self.callees: dict[str, Any] = {}
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.block = "start"
        self.task = "%task"
        self._count = 0
        self._known: dict[str, str] = {}  # pure instructions that dominate the current line

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def assign(self, instruction: str) -> str:
        """Emit an instruction that has a result, and return the result's name."""
        name = "%" + self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Like `assign`, but an equal instruction that has already run is reused."""
        if (name := self._known.get(instruction)) is None:
            name = self._known[instruction] = self.assign(instruction)
        return name

    def call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        """The text of a call with (type, value) arguments, whose function this declares."""
        self.declarations[f"declare {result} @{function}({', '.join(kind for kind, _ in arguments)})"] = None
        return f"call {result} @{function}({', '.join(map(' '.join, arguments))})"

    def enter(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    @contextmanager
    def branch(self, condition: str, then: str | None = None) -> Iterator[None]:
        """A body that runs if `condition` holds, and goes on at the block `then` or else after itself."""
        body = self.fresh()
        after = self.fresh()
        known = len(self._known)
        self.do(f"br i1 {condition}, label %{body}, label %{after}")
        self.enter(body)
        yield
        self.do(f"br label %{then or after}")
        self.enter(after)
        while len(self._known) > known:
            self._known.popitem()

    def in_step(self, function: Callable[..., T], calls: Iterable[Sequence[Any]]) -> list[T]:
        """The results of independent calls, whose instructions take turns.

        A processor looks only a few dozen instructions ahead, so in one long chain it would find little to overlap.
        """
        block = self.block
        starts = [len(self.lines)]
        results = []
        for arguments in calls:
            results.append(function(*arguments))
            starts.append(len(self.lines))
        chains = [self.lines[start:stop] for start, stop in pairwise(starts)]
        if self.block == block and len(set(map(len, chains))) == 1:  # they neither branch nor share an instruction
            self.lines[starts[0] :] = chain.from_iterable(zip(*chains, strict=True))
        return results

    def function(self, header: str) -> str:
        return "\n".join([f"define {header} #0 {{", "start:", *self.allocations, *self.lines, "ret void", "}"])


_current: ContextVar[Builder] = ContextVar("builder")
builder = _current.get


@contextmanager
def building(target: Target) -> Iterator[Builder]:
    token = _current.set(Builder(target))
    try:
        yield builder()
    finally:
        _current.reset(token)
