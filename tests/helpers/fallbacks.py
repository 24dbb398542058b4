"""Which built-in operators may stay on their definitions where kernels are asked for.

An operator that falls back gives the right values, so a test of its kernels would pass by comparing NumPy with NumPy.
Every test therefore runs under `only_named`.
"""

import re
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import pytest

from minifw.backends.stage_info import DEFINITION
from minifw.codegen import target
from minifw.compiler.ir.expressions import Result
from minifw.runtime import compiling, partition, ragged
from minifw.system.devices import CPU

NOT_TRACED = "the planner did not trace it"


def _types(node):
    return [x.type for x in (*node.inputs, *node.outputs)]


def _has_empty_blob(node):
    return any(x.size == 0 for x in _types(node))


def _has_no_numbers(node):
    return any(x.dtype.kind not in "biuf" for x in _types(node))


def _is_float64(node):
    return node.inputs[0].type.dtype == "f8"


def _is_on_gpu(node):
    return node.call.device != CPU


def _lacks_float16(node):
    return not _is_on_gpu(node) and not target.current().has_half and any(x.dtype == "f2" for x in _types(node))


class Fallback(NamedTuple):
    operators: str
    """A regular expression for their types."""
    reason: str
    """A regular expression for what, by `Explain`, has no compiled kernel."""
    applies: Callable = lambda node: True


_ADDING_AT_INDICES = [
    "SparseToDense|(Batch|BatchBucket|Segment)OneHot",
    "(BatchGather|BatchPermutation|GatherElements|GatherND|ScatterElements|ScatterND|StridedSlice|TopK)Gradient",
    "(GridSample|Pad|PadImage|Resize|ResizeNearest|RoIPool|RotaryEmbedding|UpsampleBilinear)Gradient",
]
NO_KERNEL = [
    Fallback(".*", "an empty blob", _has_empty_blob),
    Fallback(".*", "blobs of float16", _lacks_float16),
    Fallback(".*", NOT_TRACED, _has_no_numbers),
    Fallback("UniqueUniformFill", "reading an array's elements in Python"),
    Fallback(".*", "recur on this device", _is_on_gpu),
    Fallback("Pow|PowGradient", "(power|log) of float64"),
    Fallback("Einsum", "the product of u?int.*"),
    Fallback("LT|LE|GT|GE", ".* of bool"),
    Fallback(".*", "(exp|expm1|log|log1p|(arc)?(sin|cos|tan)h?|fmod) of float64", _is_float64),
    Fallback("|".join(_ADDING_AT_INDICES), "add_at on this device", _is_on_gpu),
    Fallback(".*", "(put|top_positions|pool_regions(_gradient)?|largest_in_bins) on this device", _is_on_gpu),
    Fallback(".*", "a number of ids that may change", lambda node: node.call.op.ragged_primitive is None),
    Fallback(".*", "rows of (float16|float64|u?int.*)"),
    Fallback("Iter|LearningRate|CopyFromCPUInput|EnsureCPUOutput|Copy.PUTo.PU", NOT_TRACED, _is_on_gpu),
]
"""What has no kernel, whatever its sizes. A test that expects another fallback is marked with `falls_back`."""


class UnnamedFallback(pytest.fail.Exception):
    """Not an `Exception`, which a test of bad input might take for the refusal that it expects."""


def _is_named(node, reason, allowed):
    reason = reason.removeprefix(f"{node.call.definition.type} has no compiled kernel for ")
    return any(
        re.fullmatch(operators, node.call.definition.type) and re.fullmatch(pattern, reason) and applies(node)
        for operators, pattern, applies in allowed
    )


@contextmanager
def only_named(*reasons):
    """Refuse to plan a fallback, unless it is in `NO_KERNEL`, has one of the `reasons`, or is a user's operator."""
    allowed = NO_KERNEL + [Fallback(".*", reason) for reason in reasons]

    def judge(node, reason):
        built_in = type(node.call.op).__module__.startswith("minifw.")
        if built_in and DEFINITION not in node.call.engines and not _is_named(node, reason, allowed):
            blobs = ", ".join(map(str, _types(node)))
            raise UnnamedFallback(f"{node.call.definition.type} on {blobs} was not compiled: {reason}")

    def trace_node(tracing, node, inputs, original=compiling.Tracing.trace_node):
        outputs = original(tracing, node, inputs)
        for y in outputs:
            if isinstance(y.expr, Result) and y.expr.label is y.tape.label:
                judge(node, y.expr.args[0].expr.reason)
        return outputs

    def is_compiled(node, original=partition._is_compiled):
        if not (original(node) or node.updates_rows or node.call.is_ragged):
            judge(node, NOT_TRACED)
        return original(node)

    def kernel_of(executable, node, original=ragged.Ragged._kernel_of):
        if (found := original(executable, node)) and isinstance(found, str):
            judge(node, found)
        return found

    with (
        mock.patch.object(ragged.Ragged, "_kernel_of", kernel_of),
        mock.patch.object(compiling.Tracing, "trace_node", trace_node),
        mock.patch.object(partition, "_is_compiled", is_compiled),
    ):
        yield
