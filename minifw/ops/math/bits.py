"""Functions of the bits of integers."""

import operator
from typing import Literal

from minifw.ops.context import Context
from minifw.ops.math.binary import Binary
from minifw.ops.math.unary import Not
from minifw.ops.shape_rules import INTEGERS, TRUTHS
from minifw.tensor_types import Array

_BITS = INTEGERS + TRUTHS


class BitwiseAnd(Binary):
    """Y = A & B, of integers or booleans, broadcast as in Add."""

    kinds = _BITS
    function = operator.and_


class BitwiseOr(BitwiseAnd):
    """Y = A | B, as in BitwiseAnd."""

    function = operator.or_


class BitwiseXor(BitwiseAnd):
    """Y = A ^ B, as in BitwiseAnd."""

    function = operator.xor


class BitwiseNot(Not):
    """Y = X with each bit flipped."""

    kinds = INTEGERS


class BitShift(Binary):
    """Y = A with its bits moved by B places, broadcast as in Add. To the right, the sign bit is repeated.

    A negative B moves all the bits out, as one does that is too large.
    """

    kinds = INTEGERS
    direction: Literal["LEFT", "RIGHT"]

    def f(self, ctx: Context, a: Array, b: Array) -> Array:
        xp = ctx.xp
        last = 8 * a.dtype.itemsize - 1
        shift = operator.lshift if self.direction == "LEFT" else operator.rshift
        is_within = (b >= 0) & (b <= last)
        moved = shift(a, xp.where(is_within, b, last))  # processors differ on a longer shift
        return xp.where(is_within, moved, shift(moved, 1))
