"""Running a net on a workspace's blobs."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from copy import copy

from minifw.backends.stage_info import StageInfo
from minifw.backends.values import Value
from minifw.ops.errors import OperatorError
from minifw.ops.io.queues import Waiting
from minifw.refusals import Refusal
from minifw.runtime.bound_net import run_alone
from minifw.runtime.graph import Call
from minifw.runtime.random_keys import draw_keys, restart
from minifw.runtime.recipe import Pins, Recipe
from minifw.runtime.segment import Part, Segment, calls_of
from minifw.workspace.blob import Blob, Content, values_of
from minifw.workspace.effects import describe_effect, inputs_of, run_effect
from minifw.workspace.journal import Journal
from minifw.workspace.replicas import Replica
from minifw.workspace.sending import HeadStart, following_allreduce
from minifw.workspace.store import BlobStore


class RunningNet:
    """A net's parts, and what they remember between runs in one workspace."""

    def __init__(self, name: str, parts: Sequence[Part], ws: BlobStore, one_off: bool = False) -> None:
        self.name = name
        self.calls = calls_of(parts)
        self._ws: Callable[[], BlobStore | None] = lambda: ws
        seeded = [call for call in self.calls if call.seed is not None and call.op.draws and not one_off]
        self._restarted = [call.outputs[0] for call in seeded]
        self._replica = replica = Replica.of(name, self.calls, one_off)
        salt = replica.salt if replica else 0
        self.parts = [
            part if isinstance(part, Call) else RunningSegment(part, salt, following_allreduce(parts, i))
            for i, part in enumerate(parts)
            if not (replica and isinstance(part, Call) and replica.skips(part))
        ]

    def for_keeping(self) -> "RunningNet":
        """The same net for its workspace to hold. A cycle between the two would leave all blobs to the collector."""
        twin = copy(self)
        twin._ws = weakref.ref(self._ws())
        return twin

    def _begin(self) -> Journal:
        if (ws := self._ws()) is None:
            raise RuntimeError(f"the workspace of net {self.name!r} no longer exists")
        if self._replica:
            self._replica.before_run(ws)
        while self._restarted:  # a new net starts from its seeds, whatever an earlier net drew for the same blobs
            restart(ws.random_streams, self._restarted.pop())
        return Journal(ws)

    def run(self, profile: list[StageInfo] | None = None) -> None:
        """Run once, whole or not at all. With a list, time each stage and append its line."""
        journal = self._begin()
        try:
            for part in self.parts:
                _run_part(part, journal, profile)
        except BaseException:
            journal.undo()
            raise

    def run_in_turns(self) -> Iterator[None]:
        """`run`, as a generator that pauses where an operator would wait for a queue. Closing it undoes the run."""
        journal = self._begin()
        try:
            for part in self.parts:
                if isinstance(part, Call):
                    yield from _pauses_before(part, journal.ws)
                _run_part(part, journal, None)
        except BaseException:
            journal.undo()
            raise


def _pauses_before(call: Call, ws: BlobStore) -> Iterator[None]:
    if isinstance(op := call.op, Waiting) and (blob := ws.find(call.inputs[0])) and isinstance(blob.content, Value):
        try:
            yield from op.pauses(blob.content.data)
        except Refusal as refusal:
            raise OperatorError.of(call.definition, refusal) from None


def _run_part(part: "Call | RunningSegment", journal: Journal, profile: list[StageInfo] | None) -> None:
    if isinstance(part, RunningSegment):
        part.run(journal.ws, journal, profile)
    else:
        _run_effect(part, journal.ws, journal, profile)


def _run_effect(call: Call, ws: BlobStore, journal: Journal, profile: list[StageInfo] | None) -> None:
    start = time.perf_counter()
    if call.op.traits.effect or not call.counts:
        begun = journal.head_start
        forward = begun.exchange.finish_in_background if begun and begun.call is call else None
        with journal.watching(call.writes):
            run_effect(call, ws, journal.draws, forward)
    else:  # it writes no blob by itself, so it need not be watched, which would take as long as small work
        outputs = run_alone(call, inputs_of(call, ws), ws.random_streams, journal.draws)
        blobs = journal.create_blobs(call.outputs)
        journal.write([blobs[name] for name in call.outputs], outputs)
    if profile is not None:
        profile.append(describe_effect(call, time.perf_counter() - start))


class RunningSegment:
    def __init__(self, segment: Segment, salt: int, allreduce: Call | None) -> None:
        self.allreduce = allreduce
        self.segment = segment
        self.salt = salt
        self.pins = Pins()
        self.generation = -1  # of the workspace's names, when the blobs below were looked up
        self.sources: list[Blob] = []
        self.targets: dict[str, Blob] = {}

    def _inputs(self, ws: BlobStore, journal: Journal) -> list[Value]:
        if self.generation != (generation := ws.generation()):
            self.sources = [ws.find(name) or Blob(name) for name in self.segment.inputs]
            self.targets = {}
            self.generation = generation
        if self.segment.tables:
            journal.find_free(self.sources[i] for i in self.segment.tables)
        values = [value for blob in self.sources if isinstance(value := blob.content, Value)]
        if len(values) == len(self.sources):
            return values
        for blob in self.sources:
            if blob.content is None:
                self.generation = -1
                raise ws.missing_input(self.segment.calls, blob.name)
        return values_of(self.sources)

    def run(self, ws: BlobStore, journal: Journal, profile: list[StageInfo] | None) -> None:
        segment = self.segment
        inputs = self._inputs(ws, journal)
        pinned = self.pins.names
        plan = segment.plan(inputs, pinned)
        if segment.random:
            inputs += draw_keys(segment, ws.random_streams, journal.draws, self.salt)
        if profile is not None:
            outputs, lines = plan.profile(inputs, journal.rows)
            profile += lines
        elif self.allreduce and not plan.updates_rows and (head_start := HeadStart.of(self.allreduce, plan, ws)):
            journal.head_start = head_start
            outputs = head_start.run(plan, inputs)
        else:
            outputs = plan.run(inputs, journal.rows) if plan.updates_rows else plan.run(inputs)
        if not self.targets:
            self.targets = journal.create_blobs(segment.outputs)
        self.pins.count_run()
        if not (pinned or plan.unstored):
            journal.write(self.targets.values(), outputs)
            return
        recipe = Recipe(plan, inputs, outputs, self.pins)
        contents: dict[str, Content] = dict.fromkeys(self.targets, recipe)
        contents.update(zip(plan.names, outputs, strict=False))
        for name in pinned:
            contents[name] = recipe  # which notes that the pin is still of use
        journal.write(self.targets.values(), contents.values())
