"""Pointers of the kernel language, and the checked mode that guards them."""

from dataclasses import dataclass

from minifw.codegen.builder import builder
from minifw.codegen.control import Variable
from minifw.codegen.control import when as branch
from minifw.codegen.values import (
    Bool,
    Int,
    Register,
    as_register,
    at_least,
    at_most,
    constant,
    first_lane,
    llvm_type,
    shuffle,
    suffix,
    where,
)
from minifw.tensor_types import BOOL, INT32, UINT8, DType

FAULT = "minifw_fault"
"""The word that checked code sets in place of making an access outside its buffer."""


@dataclass(frozen=True, slots=True)
class Pointer:
    """The address `name + offset` elements.

    An access covers the lanes from `first` up to `count`, and only happens `when` a condition holds.
    """

    name: str
    dtype: DType
    offset: int = 0
    bounds: tuple[Register, ...] = ()
    """In checked mode, the first address of its buffer and the one past its end."""

    def __add__(self, index: Int) -> "Pointer":
        if not isinstance(index, Register):
            return Pointer(self.name, self.dtype, self.offset + index, self.bounds)
        return Pointer(self._step(index.name), self.dtype, self.offset + index.shift, self.bounds)

    def _step(self, elements: object) -> str:
        return builder().pure(f"getelementptr {llvm_type(self._stored)}, ptr {self.name}, i64 {elements}")

    @property
    def _stored(self) -> DType:
        return UINT8 if self.dtype == BOOL else self.dtype

    @property
    def ref(self) -> str:
        return self._step(self.offset) if self.offset else self.name

    def view(self, dtype: DType) -> "Pointer":
        return Pointer(self.ref, dtype, 0, self.bounds)

    def _guarded(self, lanes: int, first: Int, count: Int, when: Bool) -> Bool:
        if not self.bounds:
            return when
        b = builder()
        size = self.dtype.itemsize
        address = Register(b.pure(f"ptrtoint ptr {self.ref} to i64"))
        first = at_least(first, 0)
        count = at_most(count, lanes)
        inside: Register = (address + first * size >= self.bounds[0]) & (address + count * size <= self.bounds[1])
        b.declarations[f"@{FAULT} = external global i64"] = None
        with branch(~inside & when & (first < count)):
            b.do(f"store i64 1, ptr @{FAULT}")
        return inside & when

    def load(
        self, lanes: int = 1, count: Int | None = None, when: Bool = True, *, first: Int = 0, other: float = 0
    ) -> Register:
        """A scalar or a vector. Lanes that are left out hold `other`."""
        b = builder()
        dtype = self._stored
        count = lanes if count is None else count
        when = self._guarded(lanes, first, count, when)
        blank = constant(other, dtype, lanes)
        if isinstance(when, Register) and _lacks_masks(lanes):
            source = either(when, Pointer(self.ref, dtype), _spare(blank, "blank"))
            return source.load(lanes, count, first=first, other=other).astype(self.dtype)
        if when is not True and not (b.target.has_masks and lanes > 1):
            result = Variable(blank)
            with branch(when):
                result.value = Pointer(self.ref, dtype).load(lanes, count, first=first, other=other)
            return result.value.astype(self.dtype)
        if mask := _mask(lanes, first, count, when):
            name = f"llvm.masked.load.{suffix(dtype, lanes)}.p0"
            text = b.call(blank.type, name, ("ptr", self.ref), ("i32", "1"), mask, blank.typed)
        else:
            text = f"load {blank.type}, ptr {self.ref}, align 1"
        return Register(b.assign(text), dtype, lanes).astype(self.dtype)

    def splat(self, lanes: int, when: Bool = True) -> Register:
        """One element in every lane."""
        return as_register(self.load(when=when), lanes=lanes)

    def store(self, x: Register, count: Int | None = None, when: Bool = True) -> None:
        if x.dtype != self.dtype:
            raise TypeError(f"cannot store {x.dtype} through a pointer to {self.dtype}")
        b = builder()
        x = x.astype(self._stored)
        count = x.lanes if count is None else count
        if isinstance(count, int) and count == 1 < x.lanes:
            # For a mask of one lane and integers that were just narrowed, LLVM's AVX-512 code stores the wide integer.
            x = first_lane(x)
        when = self._guarded(x.lanes, 0, count, when)
        if isinstance(when, Register) and _lacks_masks(x.lanes):
            either(when, Pointer(self.ref, x.dtype), _spare(constant(0, x.dtype, x.lanes), "sink")).store(x, count)
        elif when is not True and not (b.target.has_masks and x.lanes > 1):
            with branch(when):
                Pointer(self.ref, x.dtype).store(x, count)
        elif isinstance(count, int) and 0 < count < x.lanes and _lacks_masks(x.lanes):
            head = 1 << count.bit_length() - 1  # a masked store takes a dozen cycles on AMD's
            Pointer(self.ref, x.dtype).store(shuffle(range(head), x))
            if head < count:
                (Pointer(self.ref, x.dtype) + head).store(shuffle(range(head, 2 * head), x), count - head)
        elif mask := _mask(x.lanes, 0, count, when):
            name = f"llvm.masked.store.{suffix(x.dtype, x.lanes)}.p0"
            b.do(b.call("void", name, x.typed, ("ptr", self.ref), ("i32", "1"), mask))
        else:
            b.do(f"store {x}, ptr {self.ref}, align 1")

    def prefetch(self, level: int = 2, to_write: bool = False) -> None:
        """Start to bring the line into that cache. Any address is allowed.

        `to_write` also takes it from the other cores, which a store would otherwise wait for.
        """
        locality = 4 - level
        flags = (("i32", str(flag)) for flag in (int(to_write), locality, 1))  # 1 is data, not code
        builder().do(builder().call("void", "llvm.prefetch.p0", ("ptr", self.ref), *flags))

    def atomic_load(self) -> Register:
        return Register(builder().assign(f"load atomic i64, ptr {self.ref} acquire, align 8"))

    def atomic_store(self, x: Int) -> None:
        builder().do(f"store atomic {as_register(x)}, ptr {self.ref} release, align 8")

    def atomic_add(self, x: Int) -> Register:
        """Returns the word as it was."""
        return Register(builder().assign(f"atomicrmw add ptr {self.ref}, {as_register(x)} acq_rel"))

    def atomic_replace(self, old: Int, new: Int) -> Register:
        """If the word is `old`. Returns whether it was."""
        b = builder()
        pair = b.assign(f"cmpxchg ptr {self.ref}, {as_register(old)}, {as_register(new)} acq_rel acquire")
        return Register(b.assign(f"extractvalue {{i64, i1}} {pair}, 1"), BOOL)


def pointer_to(address: Register, dtype: DType) -> Pointer:
    return Pointer(builder().pure(f"inttoptr {address} to ptr"), dtype)


def either(condition: Register, yes: Pointer, no: Pointer) -> Pointer:
    name = builder().pure(f"select {condition}, ptr {yes.ref}, ptr {no.ref}")
    return Pointer(
        name, yes.dtype, 0, tuple(where(condition, *pair) for pair in zip(yes.bounds, no.bounds, strict=True))
    )


def on_stack(dtype: DType, size: int) -> Pointer:
    """A few vectors' worth of the function's own memory."""
    b = builder()
    name = "%" + b.fresh()
    b.allocations.append(f"{name} = alloca [{size} x {llvm_type(dtype)}], align {b.target.vector_bytes}")
    return Pointer(name, dtype)


def _lacks_masks(lanes: int) -> bool:
    processor = builder().target
    return lanes > 1 and processor.is_x86 and not processor.has_masks


def _spare(content: Register, purpose: str) -> Pointer:
    """Where an access goes that is not to happen: the function's one vector for this purpose, with a constant content.

    With a branch for each access, LLVM would move every vector's arithmetic behind its own, one chain after another.
    """
    b = builder()
    name = f'%"{purpose} {content}"'
    if (line := f"{name} = alloca {content.type}") not in b.allocations:
        b.allocations += [line, f"store {content}, ptr {name}"]
    return Pointer(name, content.dtype)


def lanes_below(count: Int, lanes: int) -> Register:
    """True in the first `count` lanes. A run-time count is small enough for 32 bits."""
    if isinstance(count, Register):
        return constant(range(lanes), INT32) < count.astype(INT32)
    return constant([lane < count for lane in range(lanes)], BOOL)


def in_all_lanes(condition: Bool, lanes: int) -> Register:
    """Through an integer, a condition becomes a mask in two instructions. Choosing by the scalar would branch."""
    b = builder()
    if not b.target.has_masks:
        return as_register(as_register(condition, BOOL), lanes=lanes)
    bits = b.pure(f"sext {as_register(condition, BOOL)} to i{lanes}")
    return Register(b.pure(f"bitcast i{lanes} {bits} to <{lanes} x i1>"), BOOL, lanes)


def _mask(lanes: int, first: Int, count: Int, when: Bool) -> tuple[str, str] | None:
    """The mask operand of an access, or None if it covers every lane."""
    reaches_end = isinstance(count, int) and count >= lanes
    mask: Register | None = None if reaches_end else lanes_below(count, lanes)
    if isinstance(first, Register) or first > 0:
        mask = ~lanes_below(first, lanes) & (True if mask is None else mask)
    if when is not True:
        mask = in_all_lanes(when, lanes) & (True if mask is None else mask)
    return None if mask is None else mask.typed
