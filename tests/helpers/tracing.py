"""Expressions for testing the compiler alone, traced for a back end that has only a stand-in for a kernel."""

from dataclasses import dataclass, replace
from math import prod

from minifw.compiler.ir.expressions import Elementwise, Input, KernelCall, Reduce
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.passes.fusion import fuse
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.compiler.trace.tape import Lowering, Tape
from minifw.compiler.trace.tracer import Tracer
from minifw.tensor_types import FLOAT32


@dataclass(frozen=True)
class Layer(Kernel):
    """It claims to take each of `batch` images to rows of `columns`. Nothing here runs it."""

    name: str
    batch: int
    columns: int

    @property
    def summary(self):
        return Summary("LAYER", self.name)

    @property
    def rows(self):
        return Rows(self.columns, reduces=True)

    @property
    def images(self):
        return self.batch

    def on_images(self, count):
        return replace(self, batch=count)

    def launches(self, inputs, sink):
        return iter(())


def tracer():
    return Tracer(Tape(Lowering(supports=lambda dtype: True, rules={})))


def given(xp, *shape):
    return Symbolic(xp.tape, Input(prod(shape), FLOAT32), shape)


def layer(name, x):
    """Of the same shape as x, whose first axis is the batch."""
    return call_kernel(Layer(name, len(x), x.shape[-1]), [x], x.shape, x.dtype)


def stages_of(*results):
    return fuse({y.expr for y in results})


def work_of(stage):
    """The operations, reductions and kernels of a stage, in order."""
    return [name_of(term) for term in stage.terms]


def name_of(expr):
    if isinstance(expr, KernelCall):
        return expr.kernel.name
    if isinstance(expr, Reduce):
        return f"reduce {expr.combiner}"
    return expr.operation if isinstance(expr, Elementwise) else type(expr).__name__


def softmax(xp, x):
    grown = xp.exp(x - x.max(axis=-1, keepdims=True))
    return grown / grown.sum(axis=-1, keepdims=True)
