"""Narrow factors as the register tile reads them: each lane of 32 bits holds neighbouring terms of a sum.

The conversions are expressions, so a weight's is done once, and an activation's in the epilogue that computes it.
"""

from functools import reduce
from operator import or_

import numpy as np

from minifw.codegen import target
from minifw.codegen.dots import Dot
from minifw.compiler.trace.joining import pad
from minifw.compiler.trace.symbolic import Symbolic, to_bfloat16
from minifw.tensor_types import FLOAT32

_PHOTOGRAPH_CHANNELS = 4
"""At most, with the padding of their last lane."""


def may_round(x: Symbolic) -> bool:
    """Whether a product of x may take bfloat16."""
    return x.tape.hints.allows_bfloat16 and x.dtype == FLOAT32 and target.current().has_bfloat16


def _narrow(x: Symbolic) -> Symbolic:
    return to_bfloat16(x) if x.dtype == FLOAT32 else x


def _joined(terms: list[Symbolic], count: int) -> Symbolic:
    """Into integers that have room for so many."""
    terms = [*map(_narrow, terms)]
    size = terms[0].dtype.itemsize
    whole = np.dtype(f"u{size * count}")
    return reduce(or_, (x.astype(f"u{size}").astype(whole) << 8 * size * i for i, x in enumerate(terms)))


def along_rows(x: Symbolic, run: int, dot: Dot) -> Symbolic:
    """For sums over runs of x's last axis. Zeros fill the last lane of each run.

    The planes of a photograph are joined by shifts, since copying so few channels of each pixel would be slow.
    """
    padding = -run % dot.terms
    if run == x.shape[-1] and 1 < run <= _PHOTOGRAPH_CHANNELS and x.strides[-1] != 1:
        return _joined([x[..., i] for i in range(run)], run + padding)
    return pad(_narrow(x.dense()).reshape(-1, run), ((0, 0), (0, padding)))


def across_rows(x: Symbolic) -> Symbolic:
    """For sums of bfloat16 over the last axis but one."""
    x = pad(x, [(0, 0)] * (x.ndim - 2) + [(0, x.shape[-2] % 2), (0, 0)])
    return _joined([x[..., 0::2, :], x[..., 1::2, :]], Dot.BFLOAT16.terms)
