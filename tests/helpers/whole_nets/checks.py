"""Run one seed's net in two ways, and hold it to the definitions and to itself.

The *witness* stores every value, even those that operators overwrite. Each of its operators must give what the
definition gives on the inputs that it really had. Then the same net runs with other blobs stored, pinned or replayed,
or in a `Predictor`, and each blob must have the witness's bits.
"""

from collections import Counter
from contextlib import contextmanager, suppress
from copy import copy
from math import inf
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import numpy as np

from helpers.whole_nets.intervals import Undecided
from helpers.whole_nets.models import build, place_of
from helpers.whole_nets.reference import possible_outputs, without_quantization
from minifw import core, tuning, workspace
from minifw.backends.cpu import compiling
from minifw.backends.cpu.table import assemble
from minifw.codegen import target
from minifw.compiler.ir.expressions import KernelCall
from minifw.ops.errors import OperatorError
from minifw.ops.schema import instantiate
from minifw.proto.caffe2_pb2 import CUDA, NetDef
from minifw.runtime.graph import Call
from minifw.system.devices import CPU
from minifw.workspace.explaining import explain
from minifw.workspace.model import needed_blobs
from minifw.workspace.workspace import _one_off_parts


class Run(NamedTuple):
    """One run of one of the witness's nets."""

    ops: list
    keys: dict
    before: dict
    after: dict


class Fault(AssertionError):
    """The message starts with the kind of fault, up to a colon."""


def require_same_bits(kind, name, got, expected):
    if isinstance(expected, workspace.Int8Tensor):
        if not isinstance(got, workspace.Int8Tensor) or got.quantization != expected.quantization:
            raise Fault(f"{kind}: {name} is not an Int8 blob with {expected.quantization}")
        got, expected = got.data, expected.data
    if not isinstance(expected, np.ndarray):
        return
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise Fault(f"{kind}: {name} is {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}")
    wrong = got != expected
    if got.dtype.kind == "f":
        wrong = (wrong | (np.signbit(got) != np.signbit(expected))) & ~(np.isnan(got) & np.isnan(expected))
    if wrong.any():
        first = f"{got[wrong].flat[0]!s}, not {expected[wrong].flat[0]!s}"
        raise Fault(f"{kind}: {name} differs in {wrong.sum()} of {wrong.size} elements, first {first}")


def with_copies(ops):
    """The operators, with a copy after each write that a later one replaces.

    Also, for each operator, the blobs that hold its inputs and outputs at the end. None is for a value from before.
    """
    watched = []
    places = []
    holders = {}
    for i, op in enumerate(ops):
        reads = list(map(holders.get, op.input))
        watched.append(op)
        call = Call(op, anywhere=True)
        for y, port in zip(op.output, call.op.output_ports, strict=True):
            holders[y] = y
            if any(y in later.output for later in ops[i + 1 :]):
                holders[y] = f"{y}@{i}"
                device = core.DeviceOption(0) if port in call.op.traits.host.split() else None
                watched.append(core.CreateOperator("Copy", y, holders[y], device_option=device))
        places.append((reads, list(map(holders.get, op.output))))
    return watched, places


def written_by(ops):
    return list(dict.fromkeys(y for op in ops for y in op.output))


class Trial:
    def __init__(self, seed, folder):
        self.b = b = build(seed, folder)
        self.device = core.DeviceOption(CUDA) if b.on_gpu else core.DeviceOption(0)
        ops = list(b.net.Proto().op)
        cut = b.random.randrange(len(ops)) if b.chance(0.25) else 0
        self.parts = [part for part in (ops[:cut], ops[cut:]) if part]
        """The operators of one net, or of two that share blobs."""
        self.calls = [Call(op, self.device) for op in ops]
        self.inputs = needed_blobs(b.net.Proto())
        self.outputs = written_by(ops)
        self.writers = {y: op.type for op in ops for y in op.output}
        self.rounds = [{x: b.feeds[x] for x in self.inputs}]
        """What is fed before each run."""
        self.rounds += [self.other_inputs() for _ in range(b.pick(0, 0, 0, 1, 2))]
        self.counts = Counter()
        self.saved = None
        self.compiled_for_winograd = set()

    def other_inputs(self):
        b = self.b
        chosen = [x for x in self.inputs if x in b.drawers and x not in self.outputs and b.chance(0.5)]
        with np.errstate(all="ignore"):
            return {x: np.array(b.drawers[x](), b.feeds[x].dtype) for x in chosen}

    def keys(self, number):
        """Of the random operators in one run, so that every way of running draws the same numbers."""
        random = [call.outputs[0] for call in self.calls if call.op.traits.random]
        return {y: (number * 100 + i + 1) * 0x9E3779B97F4A7C15 % 2**64 for i, y in enumerate(random)}

    def net(self, number, ops, outputs):
        return NetDef(name=f"net{number}", op=ops, external_output=outputs, device_option=self.device)

    def new_workspace(self):
        ws = workspace.Workspace()
        ws.root_folder = self.b.folder
        return ws

    def feed(self, ws, arrays):
        for name, array in arrays.items():
            ports = [(call, port) for call in self.calls for port in _ports(call, name)]
            on_host = any(call.device_at(port) == CPU or port == "iter" for call, port in ports)
            ws.feed(name, array, None if on_host else self.device)

    # The witness

    def witness(self):
        """Check each operator. Returns a `Run` for each net in each round."""
        ws = self.new_workspace()
        self.feed(ws, self.rounds[0])
        nets = []
        for number, ops in enumerate(self.parts):
            watched, places = with_copies(ops)
            outputs = written_by(watched)
            nets.append((ws.create_net(self.net(number, watched, outputs)), ops, places, outputs))
        history = []
        after = {}
        for number, arrays in enumerate(self.rounds):
            self.feed(ws, arrays)
            keys = self.keys(number)
            ws.random_streams.update(keys)
            after = after | arrays
            for net, ops, places, outputs in nets:
                with mock.patch.object(compiling, "assemble", self.noting_winograd):
                    net.run()
                before = after
                after = before | {y: ws.fetch(y) for y in outputs}
                history.append(Run(ops, keys, before, after))
                winograd = self.on_winograd(ws, net, ops) | self.compiled_for_winograd
                for op, (reads, writes) in zip(ops, places, strict=True):
                    inputs = [after[holder] if holder else before[x] for x, holder in zip(op.input, reads, strict=True)]
                    self.check_operator(op, inputs, [after[y] for y in writes], keys, winograd)
        return history

    def noting_winograd(self, *arguments):
        """`explain` leaves out what is computed once, from weights and constants alone."""
        table = assemble(*arguments)
        for stage in table.stages:
            if isinstance(stage.head, KernelCall) and stage.head.kernel.summary.algorithm == "WINOGRAD":
                self.compiled_for_winograd.add(stage.head.label.output)
        return table

    def on_winograd(self, ws, net, ops):
        """The first outputs of the operators that Winograd's algorithm has a part in."""
        if not any("Conv" in op.type for op in ops):
            return set()
        return {y for stage in explain(ws, net.name) if stage.algorithm == "WINOGRAD" for y in stage.outputs}

    def check_operator(self, op, inputs, results, keys, winograd):
        results = list(map(without_quantization, results))
        if instantiate(op).traits.runs_alone or any(y.dtype.hasobject for y in results):
            return self.check_effect(op, inputs, results)
        first = op.output[0]
        algorithm = ("forced" if op.engine == "WINOGRAD" else "chosen") if first in winograd else None
        try:
            intervals = possible_outputs(op, inputs, keys.get(first), algorithm)
        except Undecided:
            self.counts["operators that rounding leaves undecided"] += 1
            return None
        self.counts["operators held to their definitions"] += 1
        for name, y, interval in zip(op.output, results, intervals, strict=True):
            kind = f"definition of {op.type}{' by Winograd' * bool(algorithm)}"
            if interval.dtype.kind != "f" or (y.shape, y.dtype) != (interval.shape, interval.dtype):
                require_same_bits(kind, name, y, interval.low)
                continue
            self.counts["elements"] += y.size
            self.counts["elements that may be anything"] += int(interval.unknown.sum())
            if (wrong := ~interval.holds(y)).any():
                got, low, high = (x[wrong].flat[0] for x in (y, interval.low, interval.high))
                where = f"{wrong.sum()} of {wrong.size} elements of {y.dtype}"
                raise Fault(f"{kind}: {name} is wrong in {where}, first {got!s} outside [{low!s}, {high!s}]")
        return None

    def check_effect(self, op, inputs, results):
        """Alone, it gives the same. What comes out of a file or a queue is what the `Save` before it had."""
        if op.type == "Save":
            self.saved = inputs[0]
        elif op.type == "Load" or op.type.endswith("queueBlobs"):
            require_same_bits(f"definition of {op.type}", op.output[0], results[0], self.saved)
        elif op.type == "CountUp":
            require_same_bits("definition of CountUp", op.output[0], results[0], np.zeros((), "i8"))
        elif op.output:
            ws = self.new_workspace()
            for name, x in zip(op.input, inputs, strict=True):
                ws.feed(name, x)
            ws.run(op)
            for name, y in zip(op.output, results, strict=True):
                require_same_bits(f"definition of {op.type}", name, y, ws.fetch(name))

    # The other ways

    def some(self, names, share):
        return [name for name in names if self.b.chance(share)]

    def compare(self, kind, ws, names, expected):
        for name in self.b.random.sample(names, len(names)):
            require_same_bits(kind, f"{name} of {self.writers.get(name, 'an input')}", ws.fetch(name), expected[name])

    def check_created(self, history):
        b = self.b
        ws = self.new_workspace()
        self.feed(ws, self.rounds[0])
        share = b.pick(0, 0, 0.3)
        nets = []
        for number, ops in enumerate(self.parts):
            outputs = self.some(written_by(ops), share)
            nets.append(ws.create_net(self.net(number, ops, outputs)))
        watched = self.some(self.outputs, 0.25)  # the third run finds these pinned
        for number, arrays in enumerate(self.rounds):
            self.feed(ws, arrays)
            ws.random_streams.update(self.keys(number))
            for net in nets:
                net.run()
            if number < len(self.rounds) - 1:
                self.compare("fetched bits", ws, watched, history[(number + 1) * len(nets) - 1].after)
        self.feed(ws, later := self.other_inputs())
        expected = history[-1].after | later
        kind = "fetched bits"
        intact = list(dict.fromkeys(self.inputs + self.outputs))
        if not b.on_gpu and b.chance(0.5) and (survivors := self.fail_a_run(ws, nets, intact)):
            kind = "bits after a failed run"
            intact = survivors
        try:
            self.compare(kind, ws, intact, expected)
        except RuntimeError as problem:
            raise Fault(f"{kind}: {problem}") from problem

    def fail_a_run(self, ws, nets, names):
        """Run a net on a bad label or index, if one has any. Returns the blobs that must be as they were."""
        b = self.b
        readers = [(x, net) for net, ops in zip(nets, self.parts, strict=True) for x in needed_blobs(NetDef(op=ops))]
        if not (readers := [reader for reader in readers if reader[0] in b.limits]):
            return None
        name, net = b.pick(*readers)
        bad = ws.fetch(name)
        bad.flat[-1] = b.pick(b.limits[name], 2**31 - 1, -b.limits[name] - 1)
        ws.feed(name, bad)
        with suppress(OperatorError):
            net.run()
            raise Fault(f"bad index accepted: {name} holds {bad.flat[-1]}")
        self.counts["failed runs"] += 1
        return [other for other in names if other != name]

    def check_predictor(self, run):
        """Its inputs are row-major, whatever layouts the witness had. The second call must not see the first."""
        written = written_by(run.ops)
        outputs = self.some(written, 0.3) or written[-1:]
        net = self.net(0, run.ops, outputs)
        inputs = needed_blobs(net)
        predictor = workspace.Predictor(NetDef(), net, inputs=inputs, outputs=outputs)
        self.counts["predictors"] += 1
        for _ in range(2):
            predictor._random_streams.update(run.keys)
            arrays = [copy(run.before[x]) for x in inputs]
            for name, y in zip(outputs, predictor.run(arrays), strict=True):
                require_same_bits("Predictor's bits", f"{name} of {self.writers[name]}", y, run.after[name])
            for name, x in zip(inputs, arrays, strict=True):
                require_same_bits("Predictor's input", name, x, run.before[name])

    def check(self):
        history = self.witness()
        run = self.b.pick(*history)
        can_predict = written_by(run.ops) and all(map(_is_repeatable, run.ops))
        if can_predict and self.b.chance(0.3):
            self.check_predictor(run)
        else:
            self.check_created(history)


def _is_repeatable(op):
    """A `Predictor` may run it twice on the inputs that the witness had."""
    return not (instantiate(op).traits.files or "queue" in op.type.lower() or op.type == "CountUp")


def _ports(call, name):
    return [port for x, port in zip(call.inputs, call.op.input_ports, strict=True) if x == name]


@contextmanager
def _small_tables_up_to(size):
    """The plans that one-off runs share hold only for the size that they were made with."""
    _one_off_parts.cache_clear()
    try:
        with mock.patch.object(tuning, "SMALL_TABLE", size):
            yield
    finally:
        _one_off_parts.cache_clear()


def check(seed):
    """Raise a `Fault` if the seed's net has one. Returns counts of what was checked."""
    checked = place_of(seed) == "checked"
    with (
        TemporaryDirectory() as folder,
        target.using(target.named(checked=True) if checked else target.current()),
        _small_tables_up_to(-inf if seed % 3 else inf),  # these tables are all small
    ):
        trial = Trial(seed, folder)
        trial.check()
        return trial.counts
