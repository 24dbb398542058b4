"""A damaged operator is refused by one of its rules, or runs. Compiled kernels then agree with its definition."""

import io
import re
from contextlib import redirect_stderr
from unittest import mock

import numpy as np

from helpers import recordings
from helpers.damaged_operators import MAX_ELEMENTS, damage_elements, draw, random_array
from helpers.endless_loops import with_short_loops
from helpers.fuzz_examples import workspace_with
from helpers.whole_nets.intervals import Undecided
from helpers.whole_nets.reference import possible_outputs
from minifw import tuning
from minifw.backends.stage_info import DEFINITION
from minifw.codegen import target
from minifw.core import GradientRegistry
from minifw.ops.errors import OperatorError, signature
from minifw.ops.nn.conv import Convolution
from minifw.ops.quantized.int8.family import OnReals
from minifw.ops.schema import REGISTRY, Operator
from minifw.proto.arguments import argument_value
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.files import FormatError
from minifw.runtime.cutting import cut_into_segments
from minifw.runtime.graph import Call
from minifw.runtime.inferring import build_graph
from minifw.runtime.random_keys import draw_keys
from minifw.system import capacity
from minifw.workspace import Int8Tensor
from minifw.workspace.explaining import explain

TOPICS = sorted(REGISTRY)
MAX_WORK = 1 << 27
ROOM_FOR_DATA = 1 << 26
"""Bytes for a result whose size no shape rule tells beforehand. A larger one is refused."""
TOLERANCES = {2: 4e-3, 4: 2e-4, 8: 1e-9}
ON_KERNELS = "  ran on kernels"
ONCE = "once"
"""As `compiled`: only the operator itself, and only with checks, which takes a third of the time."""
DIFFERENTIATED = "  ran with its gradient"
SHORTHAND = ("If", "While", "Do", "CreateScope")
WITHOUT_KERNEL = "GivenTensor.*Fill|HasElements|IsEmpty|Shape|Size|UniqueUniformFill|SortedSegmentRangeLog.*Gradient"
"""Planning finds their results, or they are named in `fallbacks.py`."""
WITHOUT_GRADIENT = "If|While|Do|CreateScope|.*Gradient|Int8.*|BitwiseNot|Not|IsInf|IsNaN|ReplaceNaN|Sign"
"""They have a method `gradient`, which refuses."""


def assert_clear(error):
    """An operator's error has a cause only if no rule foresaw it."""
    if not isinstance(error.__cause__, FormatError | OSError | ModuleNotFoundError | None) or "its definition" in str(
        error
    ):
        raise error


def _results(op, inputs, way):
    """The outputs, or the message of a refusal."""
    try:
        ws = recordings.run([op], {}, way, workspace_with(op, inputs))
    except OperatorError as error:
        assert_clear(error)
        return str(error)
    outputs = {name: ws.fetch(name) for name in op.output if ws.has_value(name)}
    return {name: y.data if isinstance(y, Int8Tensor) else y for name, y in outputs.items()}


def _on_definitions(op, inputs):
    plain = OperatorDef.FromString(op.SerializeToString())
    plain.engine = DEFINITION
    return _results(plain, inputs, "once")


def _close(got, expected):
    """For each element. Floats may be off by a share of the largest, but have their NaNs and infinities in place."""
    if got.dtype.kind != "f":
        return np.asarray(got == expected)
    wide = expected.astype("f8")
    tolerance = TOLERANCES[got.itemsize]
    return np.isclose(got, wide, 0, tolerance * abs(wide).max(initial=1, where=np.isfinite(wide)), equal_nan=True)


def _spreads_nan(op, inputs):
    """The documented exception: a NaN or an infinity that may or may not multiply the padding."""
    if not issubclass(REGISTRY[op.type], Convolution):
        return False
    special = {name for name in op.input if inputs[name].dtype.kind == "f" and not np.isfinite(inputs[name]).all()}
    return bool(special - {op.input[2 if op.type == "ConvTransposeGradient" else 0]})


def within_rounding(op, inputs, results, algorithms):
    """For each element of each output, whether the definition could give it with its sums in another order.

    The allowance follows from the sizes of the terms (`whole_nets/intervals.py`). None if it cannot be told.
    """
    ws = workspace_with(op, inputs)
    [segment] = cut_into_segments(NetDef(op=[op]), one_off=True)
    keys = [int(high) << 32 | int(low) for high, low in (key.data for key in draw_keys(segment, {}, []))]
    winograd = "forced" if "WINOGRAD" in algorithms else None
    try:
        intervals = possible_outputs(op, [*map(ws.fetch, op.input)], next(iter(keys), None), winograd)
    except Undecided:
        return None
    return {name: interval.holds(results[name]) for name, interval in zip(op.output, intervals, strict=True)}


def _compare(op, inputs, algorithms=()):
    got, expected = _results(op, inputs, "created"), _on_definitions(op, inputs)
    assert isinstance(got, str) == isinstance(expected, str), f"only one way refuses it\n{got}\n{expected}"
    for name, y in {} if isinstance(got, str) else got.items():
        wanted = expected[name]
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype), f"{name} has another type"
        right = _close(y, wanted)
        if issubclass(REGISTRY[op.type], OnReals):  # floats that are close may lie on two sides of a tie
            right |= abs(y.astype(int) - wanted) == 1
        if _spreads_nan(op, inputs):
            right |= np.isnan(y) | np.isnan(wanted)
        if not right.all() and algorithms and (possible := within_rounding(op, inputs, got, algorithms)):
            right |= possible[name]
        elif not right.all():  # where the definition itself is lost to rounding, it is no guide
            exact = _on_definitions(op, recordings.retyped(recordings.retyped(inputs, "f8"), "f8", "f2"))
            if not isinstance(exact, str):
                right |= ~_close(wanted, exact[name])
        assert right.all(), f"{name} differs on kernels\n{y[~right][:5]}\n{wanted[~right][:5]}"


def _check_kernels(rng, op, inputs, settings, large, compiled):
    stages = explain(workspace_with(op, inputs), NetDef(op=[op], external_output=op.output), created=True)
    for stage in stages:
        if stage.algorithm == DEFINITION and stage.detail:
            what = stage.detail.removeprefix(f"{op.type} has no compiled kernel for ")
            yield f"  stayed on its definition for {re.sub(r' [-0-9(].*', ' ...', what)}"
    if algorithms := {stage.algorithm for stage in stages} - {DEFINITION}:
        yield "  compiled only" if large else ON_KERNELS
    if large:
        return
    _compare(op, inputs, algorithms)
    if algorithms and (data := {name: inputs[name] for name in op.input if name not in settings}):
        damage_elements(rng, data)
        _compare(op, inputs | data, algorithms)
    if algorithms and compiled != ONCE and rng.random() < 0.5:  # the checks change the instructions that LLVM chooses
        yield "  ran on unchecked kernels too"
        others = [target.named(name) for name in ("host", "host", "avx2", "sse4")]
        with target.using(rng.choice([*filter(target.runs_here, others)])):
            _compare(op, inputs, algorithms)


def _check_operator(rng, op, inputs, compiled):
    """Yields what happened, and returns the outputs if there are any."""
    op.device_option.random_seed = 1
    try:
        ws, call = workspace_with(op, inputs), Call(op)
        scope = {name: ws.blobs[name].tensor(with_elements=name in call.shape_inputs) for name in inputs}
        nodes = [] if call.op.traits.runs_alone or {*op.input} - {*inputs} else build_graph([call], scope)
    except OperatorError as error:
        assert_clear(error)
        yield "refused"
        return None
    large = any(node.work > MAX_WORK or y.type.size > 16 * MAX_ELEMENTS for node in nodes for y in node.outputs)
    if nodes:
        expected = None if large else _on_definitions(op, inputs)
    else:
        with mock.patch.object(capacity, "usable_bytes", return_value=ROOM_FOR_DATA):
            expected = with_short_loops(_on_definitions, op, inputs)
    yield "too large to run" if large else "refused" if isinstance(expected, str) else "ran"
    if compiled and nodes:
        yield from _check_kernels(rng, op, inputs, call.shape_inputs, large, compiled)
    elif (
        compiled
        and call.counts
        and not call.op.traits.effect
        and op.type not in SHORTHAND
        and not isinstance(expected, str)
    ):
        with mock.patch.object(tuning, "LEAST_RAGGED_ELEMENTS", 1):
            _compare(op, inputs)
        yield "  ran with the kernels that need no plan"
    return expected if isinstance(expected, dict) else None


def _described(rng, op, inputs, compiled):
    try:
        with np.errstate(all="ignore"), redirect_stderr(io.StringIO()):
            return (yield from _check_operator(rng, op, inputs, compiled))
    except BaseException as fault:
        arguments = {argument.name: argument_value(argument) for argument in op.arg}
        fault.add_note(f"{signature(op)} {op.engine} {arguments}"[:900])
        fault.add_note(", ".join(f"{name}: {x.dtype} {x.shape}" for name, x in inputs.items())[:400])
        raise


def _check_gradient(rng, op, blobs, compiled):
    seeded = rng.choice([op.output[:1]] * 3 + [op.output[-1:], op.output[:2]])
    for name in seeded:
        if not isinstance(y := blobs.get(name), np.ndarray) or y.size > 16 * MAX_ELEMENTS:
            return
        blobs[f"{name}_grad"] = random_array(rng, y.shape, y.dtype)
    if op.type == "SpatialBN" and len(op.input) > 5:  # with several batches, the caller sums these gradients
        blobs |= {f"{name}_grad": blobs[name] for name in op.input[1:3]}
    try:
        backward, _ = GradientRegistry.GetGradientForOp(op, [f"{y}_grad" if y in seeded else None for y in op.output])
    except OperatorError as error:
        assert_clear(error)
        return
    for step in backward:
        steps = _described(rng, step, {name: blobs[name] for name in step.input}, compiled)
        if (outputs := (yield from _marked("  of gradients: ", steps))) is None:
            return
        blobs |= outputs
    yield DIFFERENTIATED


def _marked(mark, outcomes):
    while True:
        try:
            yield mark + next(outcomes).strip()
        except StopIteration as end:
            return end.value


def check(kind, rng, compiled):
    """One operator, and if it runs, its gradient operators."""
    op, inputs = draw(rng, kind)
    if outputs := (yield from _described(rng, op, inputs, compiled)):
        yield from _check_gradient(rng, op, inputs | outputs, compiled and compiled != ONCE)


def goals(kind):
    """The outcomes that some cases of an operator must have."""
    operator = REGISTRY[kind]
    if operator.traits.gpu_only:
        return {"refused"}
    has_kernel = not operator.traits.runs_alone and not re.fullmatch(WITHOUT_KERNEL, kind)
    has_gradient = operator.gradient is not Operator.gradient and not re.fullmatch(WITHOUT_GRADIENT, kind)
    return {"ran", "refused", *[ON_KERNELS] * has_kernel, *[DIFFERENTIATED] * has_gradient}
