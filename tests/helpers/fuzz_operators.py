"""A damaged operator is refused by one of its rules, or runs. Compiled kernels then agree with its definition."""

import io
import re
from contextlib import redirect_stderr

import numpy as np

from helpers import recordings
from helpers.damaged_operators import MAX_ELEMENTS, damage_elements, draw, random_array, with_int8_blobs
from minifw.backends.stage_info import DEFINITION
from minifw.codegen import target
from minifw.core import GradientRegistry
from minifw.ops.errors import OperatorError, signature
from minifw.ops.nn.conv import Convolution
from minifw.ops.quantized.int8.family import OnReals
from minifw.ops.schema import REGISTRY
from minifw.proto.arguments import argument_value
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.files import FormatError
from minifw.runtime.graph import Call
from minifw.runtime.inferring import build_graph
from minifw.workspace import Int8Tensor
from minifw.workspace.explaining import explain

TOPICS = sorted(REGISTRY)
MAX_WORK = 1 << 27
TOLERANCES = {2: 4e-3, 4: 2e-4, 8: 1e-9}


def assert_clear(error):
    """An operator's error has a cause only if no rule foresaw it."""
    if not isinstance(error.__cause__, FormatError | OSError | None) or "its definition" in str(error):
        raise error


def _results(op, inputs, way):
    """The outputs, or the message of a refusal."""
    try:
        ws = recordings.run([op], with_int8_blobs(op, inputs), way)
    except OperatorError as error:
        assert_clear(error)
        return str(error)
    outputs = {name: ws.fetch(name) for name in op.output if ws.has_blob(name)}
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


def _compare(op, inputs):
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
        if not right.all():  # where the definition itself is lost to rounding, it is no guide
            exact = _on_definitions(op, recordings.retyped(recordings.retyped(inputs, "f8"), "f8", "f2"))
            if not isinstance(exact, str):
                right |= ~_close(wanted, exact[name])
        assert right.all(), f"{name} differs on kernels\n{y[~right][:5]}\n{wanted[~right][:5]}"


def _check_operator(rng, op, inputs, compiled):
    """Yields what happened, and returns the outputs if there are any."""
    op.device_option.random_seed = 1
    try:
        ws, call = recordings.run([], with_int8_blobs(op, inputs)), Call(op)
        scope = {name: ws.blobs[name].tensor(with_elements=name in call.shape_inputs) for name in inputs}
        nodes = [] if call.op.traits.runs_alone or {*op.input} - {*inputs} else build_graph([call], scope)
    except OperatorError as error:
        assert_clear(error)
        yield "refused"
        return None
    large = any(node.work > MAX_WORK or y.type.size > 16 * MAX_ELEMENTS for node in nodes for y in node.outputs)
    expected = None if large else _on_definitions(op, inputs)
    yield "too large to run" if large else "refused" if isinstance(expected, str) else "ran"
    if compiled and nodes:
        stages = explain(ws, NetDef(op=[op], external_output=op.output), created=True)
        for stage in stages:
            if stage.algorithm == DEFINITION and stage.detail:
                what = stage.detail.removeprefix(f"{op.type} has no compiled kernel for ")
                yield f"  stayed on its definition for {re.sub(r' [-0-9(].*', ' ...', what)}"
        if algorithms := {stage.algorithm for stage in stages} - {DEFINITION}:
            yield "  compiled only" if large else "  ran on kernels"
        if not large:
            _compare(op, inputs)
            if algorithms and (data := {name: inputs[name] for name in op.input if name not in call.shape_inputs}):
                damage_elements(rng, data)
                _compare(op, inputs | data)
            if algorithms and rng.random() < 0.5:  # the checks change the instructions that LLVM chooses
                yield "  ran on unchecked kernels too"
                others = [target.named(name) for name in ("host", "host", "avx2", "sse4")]
                with target.using(rng.choice([*filter(target.runs_here, others)])):
                    _compare(op, inputs)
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


def check(kind, rng, compiled):
    """One operator, and if it runs, its gradient operators."""
    op, inputs = draw(rng, kind)
    if not (outputs := (yield from _described(rng, op, inputs, compiled))):
        return
    blobs, first = inputs | outputs, op.output[0]
    if not isinstance(y := blobs[first], np.ndarray) or y.size > 16 * MAX_ELEMENTS:
        return
    blobs[f"{first}_grad"] = random_array(rng, y.shape, y.dtype)
    if op.type == "SpatialBN" and len(op.input) > 5:  # with several batches, the caller sums these gradients
        blobs |= {f"{name}_grad": blobs[name] for name in op.input[1:3]}
    try:
        backward, _ = GradientRegistry.GetGradientForOp(op, [f"{first}_grad"] + [None] * (len(op.output) - 1))
    except OperatorError as error:
        assert_clear(error)
        return
    for step in backward:
        if not (outputs := (yield from _described(rng, step, {name: blobs[name] for name in step.input}, compiled))):
            return
        blobs |= outputs
