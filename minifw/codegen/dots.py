"""The instructions of a product. Each adds to every lane of a sum the products of the terms in that lane."""

from enum import Enum

from minifw.codegen.builder import builder
from minifw.codegen.target import Target
from minifw.codegen.values import Register, as_register, first_lane, multiply_add, shuffle
from minifw.tensor_types import FLOAT32, INT16, INT32, UINT8, UINT16, UINT32, DType


class Dot(Enum):
    """What a lane of each factor holds. The factors have the type of the sum, whatever their bits mean."""

    PLAIN = ""
    """One number."""
    QUADS = "int8 quads"
    """Four unsigned bytes on the left, and four signed ones on the right. Only for a target that `has_vnni`."""
    PAIRS = "int16 pairs"
    BFLOAT16 = "bfloat16 pairs"
    """Only for a target that `has_bfloat16`."""

    @property
    def terms(self) -> int:
        return {Dot.PLAIN: 1, Dot.QUADS: 4}.get(self, 2)

    def total(self, factor: DType) -> DType:
        """The type of a sum of such factors."""
        return factor if self is Dot.PLAIN else FLOAT32 if self is Dot.BFLOAT16 else INT32

    def narrowed(self, x: Register) -> Register:
        """As a term of a pair. A bfloat16 is held as its bits."""
        return to_bfloat16(x) if self is Dot.BFLOAT16 else x.astype(INT16)

    def needs_spare_register(self, target: Target) -> bool:
        """It multiplies and adds in two instructions."""
        return self is Dot.PAIRS and not target.has_vnni

    def add(self, total: Register, left: Register, right: Register) -> Register:
        if self is Dot.PLAIN:
            return multiply_add(left, right, total)
        return {Dot.QUADS: _quads, Dot.PAIRS: _pairs, Dot.BFLOAT16: _bfloat16}[self](total, left, right)


def _x86(name: str, like: Register, *operands: tuple[str, str]) -> Register:
    b = builder()
    return Register(b.pure(b.call(like.type, f"llvm.x86.{name}", *operands)), like.dtype, like.lanes)


def _quads(total: Register, left: Register, right: Register) -> Register:
    name = f"avx512.vpdpbusd.{total.lanes * 32}"
    return _x86(name, total, total.typed, left.view(UINT8).typed, right.view(UINT8).typed)


def _pairs(total: Register, left: Register, right: Register) -> Register:
    processor = builder().target
    if not processor.is_x86 or total.lanes != processor.lanes(INT32):
        low = ((left << 16) >> 16) * ((right << 16) >> 16)
        return total + low + (left >> 16) * (right >> 16)
    words = left.view(INT16).typed, right.view(INT16).typed
    if processor.has_vnni:
        return _x86(f"avx512.vpdpwssd.{total.lanes * 32}", total, total.typed, *words)
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[total.lanes]
    return total + _x86(name, total, *words)


def _bfloat16(total: Register, left: Register, right: Register) -> Register:
    b = builder()
    halves = f"<{2 * total.lanes} x bfloat>"
    factors = ((halves, b.pure(f"bitcast {x} to {halves}")) for x in (left, right))
    return _x86(f"avx512bf16.dpbf16ps.{total.lanes * 32}", total, total.typed, *factors)


def to_bfloat16(x: Register) -> Register:
    """The bits of the bfloat16 that is nearest to each float32. Only for a target that `has_bfloat16`."""
    b = builder()
    lanes = b.target.lanes(FLOAT32)
    if (half := x.lanes // 2) >= lanes:
        low, high = (to_bfloat16(shuffle(range(start, start + half), x)) for start in (0, half))
        return shuffle(range(x.lanes), low, high)
    whole = as_register(x, lanes=lanes) if x.lanes == 1 else shuffle([i % x.lanes for i in range(lanes)], x)
    halves = f"<{lanes} x bfloat>"
    rounded = b.pure(b.call(halves, f"llvm.x86.avx512bf16.cvtneps2bf16.{lanes * 32}", whole.typed))
    bits = Register(b.pure(f"bitcast {halves} {rounded} to <{lanes} x i16>"), UINT16, lanes)
    return first_lane(bits) if x.lanes == 1 else shuffle(range(x.lanes), bits)


def paired(first: Register, second: Register, dtype: DType) -> Register:
    """From two vectors of 16-bit terms, one whose lanes hold a term of each."""
    low, high = (x.view(UINT16).astype(UINT32) for x in (first, second))
    return (low | high << 16).view(dtype)
