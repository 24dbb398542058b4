"""The text of the LLVM function that is being written. Everything in the kernel language appends to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from minifw.codegen.target import Target


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, None] = {}
        self.callees: dict[str, Any] = {}
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.block = "start"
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
