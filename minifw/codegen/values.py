"""Scalars and vectors of the kernel language. Python's operators on them emit instructions.

Python numbers mix in freely, so whatever is already known when a kernel is written costs nothing when it runs.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias, Union, overload

import numpy as np

from minifw.codegen.builder import builder
from minifw.tensor_types import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType

Int: TypeAlias = Union[int, "Register"]
Size: TypeAlias = Any
"""A size in a kernel's run-time arguments: an int while a plan is made, and a `Register` while code is written."""
Bool: TypeAlias = Union[bool, "Register"]
Number: TypeAlias = Union[float, "Register"]


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        scalar = {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    else:
        scalar = "i1" if dtype == BOOL else f"i{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def suffix(dtype: DType, lanes: int) -> str:
    """How the name of an intrinsic spells a type."""
    vector = f"v{lanes}" if lanes > 1 else ""
    kind = "f" if dtype.kind == "f" else "i"
    return f"{vector}{kind}{dtype.itemsize * 8}"


def _literal(number: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", dtype.type(number)).hex()
    return str(bool(number)).lower() if dtype == BOOL else str(int(number))


def _operator(name: str, reflected: bool = False) -> Callable[["Register", Number], "Register"]:
    return (lambda a, b: _binary(name, b, a)) if reflected else (lambda a, b: _binary(name, a, b))


class Register:
    """An index is `name + shift`. Keeping the constant apart lets it become part of an address."""

    __slots__ = ("dtype", "lanes", "name", "shift")

    def __init__(self, name: str, dtype: DType = INT64, lanes: int = 1, shift: int = 0) -> None:
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.shift = shift

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    @property
    def ref(self) -> str:
        return builder().pure(f"add i64 {self.name}, {self.shift}") if self.shift else self.name

    @property
    def typed(self) -> tuple[str, str]:
        return self.type, self.ref

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("Python cannot branch on a value that only the running kernel knows; use `when` or `where`")

    __add__ = _operator("add")
    __radd__ = _operator("add", True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", True)
    __floordiv__ = _operator("udiv")  # of indices, which are not negative
    __rfloordiv__ = _operator("udiv", True)
    __mod__ = _operator("urem")
    __rmod__ = _operator("urem", True)
    __and__ = _operator("and")
    __rand__ = _operator("and", True)
    __or__ = _operator("or")
    __ror__ = _operator("or", True)
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")

    def __neg__(self) -> "Register":
        return Register(builder().pure(f"fneg {self}"), self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Register":
        return self ^ -1

    def __abs__(self) -> "Register":
        return intrinsic("fabs", self) if self.dtype.kind == "f" else where(self < 0, -self, self)

    def _convert(self, how: str, dtype: DType, lanes: int) -> "Register":
        return Register(builder().pure(f"{how} {self} to {llvm_type(dtype, lanes)}"), dtype, lanes)

    def view(self, dtype: DType) -> "Register":
        """The same bits as another type."""
        return self._convert("bitcast", dtype, self.lanes * self.dtype.itemsize // dtype.itemsize)

    def astype(self, dtype: DType) -> "Register":
        old = self.dtype
        signed = old.kind == "i"
        if dtype == old:
            return self
        if (old, dtype) == (FLOAT64, FLOAT16):
            return _rounded_to_odd(self).astype(dtype)
        if FLOAT16 in (old, dtype) and FLOAT32 not in (old, dtype):  # processors convert halves to float32 only
            return self.astype(FLOAT32).astype(dtype)
        if dtype == BOOL:
            return ~equal(self, 0)
        if dtype.kind == old.kind == "f":
            how = "fpext" if dtype.itemsize > old.itemsize else "fptrunc"
        elif dtype.kind == "f":
            how = "sitofp" if signed else "uitofp"
        elif old.kind == "f":  # out of range, the result is arbitrary, as in NumPy, but it must be some number
            whole = self._convert("fptosi", INT32 if np.can_cast(dtype, INT32) else INT64, self.lanes)
            return Register(builder().pure(f"freeze {whole}"), whole.dtype, self.lanes).astype(dtype)
        elif old == BOOL or dtype.itemsize > old.itemsize:
            how = "sext" if signed else "zext"
        else:
            how = "trunc" if dtype.itemsize < old.itemsize else "bitcast"
        return self._convert(how, dtype, self.lanes)


def _rounded_to_odd(x: Register) -> Register:
    """As float32, towards 0 and odd if bits were lost, so that a second rounding meets no false tie."""
    nearest = x.astype(FLOAT32)
    back = nearest.astype(FLOAT64)
    truncated = nearest.view(INT32) - (abs(back) > abs(x)).astype(INT32)
    return (truncated | (~equal(back, x)).astype(INT32)).view(FLOAT32)


def constant(numbers: Any, dtype: DType, lanes: int = 1) -> Register:
    """One number in every lane, or a list with a number for each."""
    scalar = llvm_type(dtype)
    if isinstance(numbers, list | range):
        return Register(f"<{', '.join(f'{scalar} {_literal(n, dtype)}' for n in numbers)}>", dtype, len(numbers))
    text = _literal(numbers, dtype)
    return Register(text if lanes == 1 else f"splat ({scalar} {text})", dtype, lanes)


def as_register(x: Number, dtype: DType = INT64, lanes: int = 1) -> Register:
    """A Python number as a constant of `dtype`, and a scalar repeated in every lane."""
    if not isinstance(x, Register):
        return constant(x, dtype, lanes)
    if x.lanes == lanes:
        return x
    one = builder().pure(f"insertelement {llvm_type(x.dtype, lanes)} poison, {x}, i32 0")
    return shuffle([0] * lanes, Register(one, x.dtype, lanes))


def _matched(*operands: Number, lanes: int = 1) -> list[Register]:
    values = [x for x in operands if isinstance(x, Register)]
    dtype = values[0].dtype if values else INT64
    if any(x.dtype != dtype for x in values):
        raise TypeError(f"operands of different types: {[x.dtype for x in values]}")
    widest = max([lanes, *(x.lanes for x in values)])
    return [as_register(x, dtype, widest) for x in operands]


def _fold(name: str, a: Number, b: Number) -> Any:
    """The result of index or flag arithmetic that needs no instruction, or a simpler one. Otherwise None."""
    if not isinstance(a, Register) and name in ("add", "mul", "and", "or"):
        a, b = b, a
    if not isinstance(a, Register):
        return None
    if a.dtype == BOOL and isinstance(b, bool) and name in ("and", "or"):
        neutral = name == "and"
        return a if b == neutral else b
    if a.dtype != INT64 or a.lanes > 1:
        return None
    sign = {"add": 1, "sub": -1}.get(name)
    if isinstance(b, Register):
        if sign and b.lanes == 1 and (a.shift or b.shift):
            return _binary(name, Register(a.name), Register(b.name)) + (a.shift + sign * b.shift)
    elif sign:
        return Register(a.name, shift=a.shift + sign * int(b))
    elif (name, b) in (("mul", 1), ("udiv", 1)):
        return a
    elif (name, b) in (("mul", 0), ("urem", 1)):
        return 0
    elif name == "mul" and a.shift:
        return Register(a.name) * b + a.shift * b
    return None


def _binary(name: str, left: Number, right: Number) -> Register:
    if (folded := _fold(name, left, right)) is not None:
        return folded  # type: ignore[no-any-return]
    a, b = _matched(left, right)
    real = a.dtype.kind == "f"
    signed = a.dtype.kind == "i"
    dtype = a.dtype
    if name in ("lt", "le", "gt", "ge", "eq"):
        sign = "s" if signed else "u"
        predicate = name if name == "eq" else sign + name
        code = f"fcmp o{name}" if real else f"icmp {predicate}"
        dtype = BOOL
    elif real:
        code = f"f{name}"  # with no flags, so that LLVM rounds it the same way in every loop
    elif name == "shr":
        code = "ashr" if signed else "lshr"
    else:
        code = name
    return Register(builder().pure(f"{code} {a}, {b.ref}"), dtype, a.lanes)


@overload
def equal(a: Register, b: Number) -> Register: ...
@overload
def equal(a: Number, b: Number) -> Bool: ...
def equal(a: Number, b: Number) -> Bool:
    return _binary("eq", a, b) if isinstance(a, Register) or isinstance(b, Register) else a == b


def within(i: Int, size: Int) -> Bool:
    """0 <= i < size, as one comparison."""
    if isinstance(i, int) and isinstance(size, int):
        return 0 <= i < size
    a, b = _matched(i, size)
    return Register(builder().pure(f"icmp ult {a}, {b.ref}"), BOOL, a.lanes)


@overload
def where(condition: Register, yes: Number, no: Number) -> Register: ...
@overload
def where(condition: Bool, yes: Number, no: Number) -> Any: ...
def where(condition: Bool, yes: Number, no: Number) -> Any:
    if not isinstance(condition, Register):
        return yes if condition else no
    a, b = _matched(yes, no, lanes=condition.lanes)
    return Register(builder().pure(f"select {condition}, {a}, {b}"), a.dtype, a.lanes)


def at_least(x: Number, floor: Number) -> Any:
    """The larger of the two, or NaN if `x` is. It is one instruction; `maths.maximum` looks at both for NaN."""
    return where(x < floor, floor, x)


def at_most(x: Number, ceiling: Number) -> Any:
    return where(x > ceiling, ceiling, x)


def intrinsic(name: str, x: Register, *others: Register) -> Register:
    b = builder()
    call = b.call(x.type, f"llvm.{name}.{suffix(x.dtype, x.lanes)}", x.typed, *(other.typed for other in others))
    return Register(b.pure(call), x.dtype, x.lanes)


def multiply_add(a: Number, b: Number, c: Number) -> Register:
    """a * b + c, rounded once where the processor can. Nothing else leaves a product unrounded."""
    x, y, z = _matched(a, b, c)
    return intrinsic("fma", x, y, z) if x.dtype.kind == "f" and builder().target.has_fma else x * y + z


def shuffle(lanes: Sequence[int], a: Register, b: Register | None = None) -> Register:
    """The given lanes of `a` followed by `b`."""
    if b is None and list(lanes) == list(range(a.lanes)):
        return a
    order = constant(list(lanes), INT32) if any(lanes) else f"<{len(lanes)} x i32> zeroinitializer"
    return Register(builder().pure(f"shufflevector {a}, {a if b is None else b}, {order}"), a.dtype, len(lanes))


def first_lane(x: Register) -> Register:
    return Register(builder().pure(f"extractelement {x}, i32 0"), x.dtype)


def permuted(x: Register, lanes: Register) -> Register:
    """`shuffle` by int32 lanes that are known only as it runs. Only for 8 or 16 lanes of 32 bits, on x86."""
    b = builder()
    name = {8: "avx2.permd", 16: "avx512.permvar.si.512"}[x.lanes]
    call = b.call(lanes.type, f"llvm.x86.{name}", x.view(INT32).typed, lanes.typed)
    return Register(b.pure(call), INT32, x.lanes).view(x.dtype)


def scaled(x: Register, exponent: Register) -> Register:
    """x * 2**exponent, rounded once. Only for 16 lanes of float32, with AVX-512."""
    b = builder()
    all_lanes = "i16", "-1"
    usual_rounding = "i32", "4"
    name = "llvm.x86.avx512.mask.scalef.ps.512"
    call = b.call(x.type, name, x.typed, exponent.typed, x.typed, all_lanes, usual_rounding)
    return Register(b.pure(call), x.dtype, x.lanes)


def fold_lanes(combine: Callable[[Register, Register], Register], x: Register) -> Register:
    """Reduce a vector to a scalar, by halves."""
    half = x.lanes // 2
    while half:
        x = combine(x, shuffle([lane ^ half for lane in range(x.lanes)], x))
        half = half // 2
    return first_lane(x)


def any_lane(condition: Register) -> Register:
    b = builder()
    integer = f"i{condition.lanes}"
    bits = b.pure(f"bitcast {condition} to {integer}")
    return Register(b.pure(f"icmp ne {integer} {bits}, 0"), BOOL)


def sums_of_lanes(vectors: Sequence[Register]) -> Register:
    """In each lane, the sum of one vector. Each round halves every partial sum, which lets two vectors share one."""
    lanes = len(vectors)
    while half := len(vectors) // 2:
        low = [lanes + lane - half if lane & half else lane for lane in range(lanes)]
        high = [lane + half for lane in low]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [shuffle(low, a, b) + shuffle(high, a, b) for a, b in pairs]
    return vectors[0]


def transposed(rows: Sequence[Register]) -> list[Register]:
    """The columns of a matrix whose number of rows is a power of two, each vector holding whole columns in turn.

    Each round interleaves the rows half the matrix apart, which rotates the bits of an element's position by one.
    """
    rows = list(rows)
    lanes = rows[0].lanes
    half = len(rows) // 2
    halves = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, lanes // 2)]
    for _ in range(half.bit_length()):
        rows = [shuffle(order, rows[i], rows[i + half]) for i in range(half) for order in halves]
    return rows
