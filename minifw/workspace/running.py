"""Running a program on a workspace's blobs."""

import hashlib
import os
import time
import weakref
from collections.abc import Callable, Sequence
from copy import copy
from typing import TYPE_CHECKING

import numpy as np

from minifw.backends import backend_for
from minifw.backends.cuda import verdicts
from minifw.ops.context import Array, Context, Opaque
from minifw.ops.errors import OperatorError, Refusal, require, suggest
from minifw.planner.backend import DEFINITION, StepInfo
from minifw.planner.graph import Call
from minifw.planner.locks import fork_safe_lock
from minifw.planner.segment import Program, Segment
from minifw.planner.values import OPAQUE_FORM, Value
from minifw.proto.devices import CPU
from minifw.workspace.blob import Blob, Content, values_of
from minifw.workspace.journal import Journal
from minifw.workspace.recipe import Pins, Recipe
from minifw.workspace.replicas import Replica

if TYPE_CHECKING:
    from minifw.workspace.workspace import Workspace

_drawing = fork_safe_lock()  # threads that share a Predictor share its random streams


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class _Advanced(int):
    """A random stream's key as a run left it, and not as a checkpoint restored it."""


def missing_input(calls: Sequence[Call], name: str, ws: "Workspace") -> OperatorError:
    """The error for the first of `calls` that reads a blob with no value."""
    call = next(call for call in calls if name in call.inputs)
    if name in ws.blobs:
        return OperatorError.of(call.definition, f"blob {name!r} has no value yet")
    return OperatorError.of(call.definition, f"blob {name!r} does not exist{suggest(name, ws.blobs)}")


class RunningNet:
    """A program and what it remembers between runs in one workspace."""

    def __init__(self, program: Program, ws: "Workspace") -> None:
        self.program, self.name, self._streams = program, program.name, ws.random_streams
        seeded = [call for call in program.calls if call.seed is not None and call.op.draws and not program.one_off]
        self._restarted = [call.outputs[0] for call in seeded]
        self._ws: Callable[[], Workspace | None] = lambda: ws
        self._replica = replica = Replica.of(program)
        self.parts = [
            _Effect(part) if isinstance(part, Call) else RunningSegment(part, i, replica.salt if replica else 0)
            for i, part in enumerate(program.parts)
            if not (replica and isinstance(part, Call) and replica.skips(part))
        ]

    def for_keeping(self) -> "RunningNet":
        """The same net for its workspace to hold. A cycle between the two would leave all blobs to the collector."""
        twin = copy(self)
        twin._ws = weakref.ref(self._ws())
        return twin

    def run(self, profile: list[StepInfo] | None = None) -> None:
        """Run once, whole or not at all. With a list, time each step and append its line."""
        if (ws := self._ws()) is None:
            raise RuntimeError(f"the workspace of net {self.name!r} no longer exists")
        if self._replica:
            self._replica.before_run(ws)
        while self._restarted:  # a new net starts from its seeds, whatever an earlier net drew for the same blobs
            if isinstance(self._streams.get(name := self._restarted.pop()), _Advanced):
                del self._streams[name]
        journal = Journal(ws)
        try:
            for part in self.parts:
                part.run(ws, journal, profile)
            if verdicts.pending:
                journal.await_verdicts()
        except BaseException:
            journal.undo()
            raise


class RunningSegment:
    def __init__(self, segment: Segment, position: int, salt: int) -> None:
        self.segment, self.position, self.salt = segment, position, salt
        self.pins = Pins()
        self.generation = -1  # of the workspace's names, when the blobs below were looked up
        self.sources: list[Blob] = []
        self.targets: dict[str, Blob] = {}

    def _inputs(self, ws: "Workspace", journal: Journal) -> list[Value]:
        if self.generation != (generation := ws.generation()):
            self.sources = [ws.find(name) or Blob(name) for name in self.segment.inputs]
            self.targets, self.generation = {}, generation
        if self.segment.tables:
            journal.find_free(self.sources[i] for i in self.segment.tables)
        values = [value for blob in self.sources if isinstance(value := blob.content, Value)]
        if len(values) == len(self.sources):
            return values
        for blob in self.sources:
            if blob.content is None:
                self.generation = -1
                raise missing_input(self.segment.calls, blob.name, ws)
        return values_of(self.sources)

    def _keys(self, ws: "Workspace", journal: Journal) -> list[Value]:
        """A key for each random operator. With a seed, a one-off run always gets the same ones."""
        keys, streams = [], ws.random_streams
        for i, call in enumerate(self.segment.random):
            key = int.from_bytes(os.urandom(8)) if call.seed is None else _digest(call.seed, self.position, i)
            if not self.segment.one_off and call.op.draws:
                with _drawing:
                    key = streams.get(call.outputs[0], key)
                    journal.advance(call.outputs[0], _Advanced(_digest(key)))
            key = _digest(key, self.salt) if self.salt else key
            keys.append(backend_for(CPU).adopt(np.array(divmod(key, 1 << 32), np.uint32)))
        return keys

    def run(self, ws: "Workspace", journal: Journal, profile: list[StepInfo] | None) -> None:
        segment, inputs = self.segment, self._inputs(ws, journal)
        plan = segment.plan(inputs, pinned := self.pins.names)
        if segment.random:
            inputs += self._keys(ws, journal)
        if profile is not None:
            outputs, lines = plan.profile(inputs, journal.rows)
            profile += lines
        else:
            outputs = plan.run(inputs, rows=journal.rows) if plan.updates_rows else plan.run(inputs)
        if not self.targets:
            self.targets = journal.create_blobs(segment.outputs)
        self.pins.count_run()
        if not (pinned or plan.unstored):
            journal.write(self.targets.values(), outputs)
            return
        contents: dict[str, Content] = dict.fromkeys(self.targets, recipe := Recipe(plan, inputs, outputs, self.pins))
        contents.update(zip(plan.names, outputs, strict=False))
        for name in pinned:
            contents[name] = recipe  # which notes that the pin is still of use
        journal.write(self.targets.values(), contents.values())


def _in_private_layout(y: Array, like: Value) -> bool:
    """Whether a result kept its input's private layout, as a gradient does that is averaged over ranks."""
    if not (like.form.strides and isinstance(y, np.ndarray) and isinstance(x := like.data, np.ndarray)):
        return False
    return (y.shape, y.dtype) == (x.shape, x.dtype) and y.squeeze().strides == x.squeeze().strides


class _Effect:
    """An operator with side effects. Its outputs' types are whatever it returns."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def run(self, ws: "Workspace", journal: Journal, profile: list[StepInfo] | None) -> None:
        call, start = self.call, time.perf_counter()
        sources = []
        for name in call.inputs:
            if (blob := ws.find(name)) is None or blob.content is None:
                raise missing_input([call], name, ws)
            sources.append(blob)
        inputs = values_of(sources)
        with journal.watching(call.outputs):
            self._write(ws, inputs)
        if profile is not None:
            profile.append(describe_effect(call, time.perf_counter() - start))

    def _write(self, ws: "Workspace", inputs: list[Value]) -> None:
        call = self.call
        try:
            outputs = self._compute(ws, inputs)
        except Exception as problem:
            refused = isinstance(problem, Refusal)
            message = problem if refused else f"{type(problem).__name__}: {problem}"
            raise OperatorError.of(call.definition, message, [x.form.type for x in inputs]) from (
                None if refused else problem
            )
        for name, value in zip(call.outputs, outputs, strict=True):
            if value is not None:
                ws.create_blob(name).content = value

    def _compute(self, ws: "Workspace", inputs: list[Value]) -> list[Value | None]:
        call, backend = self.call, backend_for(self.call.device)
        call.check_inputs([x.form for x in inputs])
        with backend.activate():
            results = call.op.forward(Context(backend.xp, call.definition, blobs=ws), *(x.data for x in inputs))
            require(len(results) >= len(call.outputs), f"it gave {len(results)} outputs; {len(call.outputs)} are named")
            outputs: list[Value | None] = []
            for i, (port, y) in enumerate(zip(call.op.output_ports, results, strict=False)):
                if y is None:  # the operator wrote this blob itself
                    outputs.append(None)
                elif isinstance(y, Opaque | bytes):
                    outputs.append(Value(y, OPAQUE_FORM))
                elif i < len(inputs) and _in_private_layout(y, inputs[i]):
                    y.setflags(write=False)
                    outputs.append(Value(y, inputs[i].form))
                else:
                    outputs.append(backend_for(call.device_at(port)).adopt(y))
        return outputs


def describe_effect(call: Call, seconds: float | None = None) -> StepInfo:
    return StepInfo((call.definition.type,), tuple(call.outputs[:1]), DEFINITION, "side effect", seconds=seconds)
