"""Copies of values, by all the threads."""

from functools import lru_cache

import numpy as np

from minifw import tuning
from minifw.backends.cpu.compiling import CompiledTrace
from minifw.backends.cpu.memory import Leased
from minifw.backends.interface import Trace
from minifw.backends.values import Form, Value, form_of
from minifw.codegen import target
from minifw.codegen.target import Target
from minifw.compiler.ir.expressions import Input, copy_of
from minifw.compiler.trace.strided import Strided
from minifw.compiler.trace.tape import Lowering, Tape
from minifw.system.locks import planning
from minifw.system.threads import thread_count


@lru_cache(maxsize=tuning.REMEMBERED_COPIERS)
def _copier(form: Form, _target: Target, _threads: int) -> CompiledTrace:
    shape = form.type.shape
    source = Input(form.type.size, np.dtype(f"u{form.type.dtype.itemsize}"))  # so types of one size share their code
    tape = Tape(Lowering(supports=lambda _: True, rules={}))
    turned = Strided(tape, source, shape, form.strides).dense().expr
    copy = copy_of(source.whole) if turned is source else turned
    with planning:
        return CompiledTrace(Trace([(source, form)], [(copy, form_of(shape, form.type.dtype))]))


def row_major(value: Value) -> Leased:
    """A copy, out of any private layout."""
    return _copier(value.form, target.current(), thread_count()).run([value])[0]
