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

from minifw.backends.cpu import CpuBackend
from minifw.backends.cuda import CudaBackend
from minifw.codegen import target
from minifw.planner import expressions, tracing
from minifw.planner.backend import DEFINITION
from minifw.planner.definitions import DefinitionStep
from minifw.proto.devices import CPU

NOT_TRACED = "the back end did not trace it"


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
    """A regular expression for what `Explain` says."""
    applies: Callable = lambda node: True


NO_KERNEL = [
    Fallback(".*", "a blob is empty, or .*", _has_empty_blob),
    Fallback(".*", ".* of a type without kernels", _lacks_float16),
    Fallback(".*", NOT_TRACED, _has_no_numbers),
    Fallback("ArgMax|ArgMin", "there is no kernel for the position of an extreme"),
    Fallback("LearningRate", "it reads the elements of an array"),
    Fallback("Div", "it reads the elements of an array", lambda node: node.inputs[0].type.dtype.kind != "f"),
    Fallback("Pow|PowGradient", "it takes a power other than .*", lambda node: len(node.inputs) > 1),
    Fallback("BatchMatMul(Gradient)?", "it takes a product other than .*", lambda node: _types(node)[1].ndim > 2),
    Fallback("BatchMatMulGradient", "it takes a product other than .*", lambda node: _types(node)[0].ndim > 2),
    Fallback("LT|LE|GT|GE", "there is no kernel for .* of bool"),
    Fallback(".*", "there is no kernel for (exp|expm1|log|log1p|tanh) of float64", _is_float64),
    Fallback(
        "SparseToDense|ScatterWeightedSum|(BatchGather|PadImage|Resize|ResizeNearest)Gradient",
        "adding at indices takes CuPy's atomic additions",
        _is_on_gpu,
    ),
    Fallback("Iter|LearningRate|CopyFromCPUInput|EnsureCPUOutput|Copy.PUTo.PU", NOT_TRACED, _is_on_gpu),
]
"""What has no kernel, whatever its sizes. A test that expects another fallback is marked with `falls_back`."""


class UnnamedFallback(pytest.fail.Exception):
    """Not an `Exception`, which a test of bad input might take for the refusal that it expects."""


def _is_named(node, reason, allowed):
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

    def trace_node(xp, node, inputs, original=tracing._trace_node):
        outputs = original(xp, node, inputs)
        for y in outputs:
            if y.expr.kind == expressions.RESULT and y.expr.node is node:
                _, reason = y.expr.args[0].expr.detail
                judge(node, reason)
        return outputs

    def watched(tune):
        def watching(*arguments):
            steps = tune(*arguments)
            for step in steps:
                if isinstance(step, DefinitionStep):
                    judge(step.node, NOT_TRACED)
            return steps

        return watching

    with (
        mock.patch.object(tracing, "_trace_node", trace_node),
        mock.patch.object(CpuBackend, "tune", watched(CpuBackend.tune)),
        mock.patch.object(CudaBackend, "tune", watched(CudaBackend.tune)),
    ):
        yield
