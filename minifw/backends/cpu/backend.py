"""The CPU's back end."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from minifw import tuning
from minifw.backends.cpu.memory import Leased, copied, may_be_ids
from minifw.backends.interface import Executable, RaggedKernel, Refuse, Runner, Saved, Trace
from minifw.backends.values import Value, form_of
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.ragged import RaggedPrimitive, find_distinct, reduce_bags
from minifw.compiler.trace.primitives.suppression import suppress
from minifw.system.threads import thread_count
from minifw.tensor_types import Array, ArrayModule, TensorType

if TYPE_CHECKING:
    from minifw.compiler.trace.tape import Lowering


class CpuBackend:
    xp: ArrayModule = np
    algorithms: Collection[str] = ("DIRECT", "DEPTHWISE", "WINOGRAD", "PLANAR", "WINDOW", "FUSED")
    _has_kernels = False

    def activate(self) -> np.errstate:
        return np.errstate(all="ignore")

    def synchronize(self) -> None:
        """Work on the CPU has finished when its call returns."""

    def adopt(self, array: Array) -> Value:
        array = np.asarray(array.get() if hasattr(array, "get") else array, order="C")
        array.setflags(write=False)
        return Value(array, form_of(array.shape, array.dtype))

    def upload(self, array: Array) -> Value:
        if array.dtype.hasobject:
            return self.adopt(array.copy())
        if array.nbytes >= tuning.SHARED_COPY_BYTES and array.flags.c_contiguous and not may_be_ids(array):
            return self._copy(Value(array, form_of(array.shape, array.dtype)))
        return copied(array)

    def download(self, value: Value) -> NDArray[np.generic]:
        if not isinstance(value, Leased):
            return np.array(value.data, order="C")
        if value.form.type.nbytes < tuning.LEASED_BYTES:
            return value.view().copy()
        return self._copy(value).lease.array(form_of(value.form.type.shape, value.form.type.dtype), writable=True)

    export = download

    def borrow(self, given: Any) -> Array:
        return np.from_dlpack(given)

    def _copy(self, value: Value) -> Leased:
        """In row-major order, by all threads once a plan has started them."""
        if self._has_kernels and (value.form.strides or value.data.nbytes >= tuning.SHARED_COPY_BYTES):
            from minifw.backends.cpu.copying import row_major

            return row_major(value)
        return copied(value.data)

    def is_unshared(self, value: Value) -> bool:
        return isinstance(value, Leased) and value.form.strides is None and value.is_sole_user()

    def writable(self, value: Value) -> Array:
        assert isinstance(value, Leased)
        return value.array(writable=True)

    # LLVM is loaded only by programs that need it.

    def lowering(self) -> "Lowering":
        from minifw.backends.cpu.lowering import lowering

        return lowering(self)

    def compile(self, trace: Trace) -> Executable:
        from minifw.backends.cpu.compiling import CompiledTrace

        self._has_kernels = True
        return CompiledTrace(trace)

    def ragged_kernel(
        self, primitive: RaggedPrimitive, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
    ) -> RaggedKernel | str:
        from minifw.backends.cpu.lowering import ragged_kernel

        return ragged_kernel(primitive, inputs, outputs)

    def call(self, primitive: Primitive[...], *args: Any) -> Array:
        if primitive is suppress:
            from minifw.backends.cpu.loops.suppression import suppress_now

            return suppress_now(*args)
        if primitive is reduce_bags and sum(x.size for x in args[-1].values()) >= tuning.LEAST_RAGGED_ELEMENTS:
            from minifw.backends.cpu.ragged.segments import reduce_segments_now

            return reduce_segments_now(*args)
        if primitive is find_distinct and self._sorts_by_digits(len(args[0])):
            from minifw.backends.cpu.ragged.sorting import find_distinct_now

            return find_distinct_now(*args)
        return primitive(np, *args)

    def _sorts_by_digits(self, count: int) -> bool:
        """A few ids are not worth loading LLVM for."""
        least = 1 if self._has_kernels else tuning.LEAST_RAGGED_ELEMENTS
        return least <= count <= tuning.MAX_RADIX_IDS

    def conditions(self) -> str:
        """What its executables depend on, besides their traces."""
        from minifw.codegen import target

        processor = target.current()
        return f"{processor.description} {processor.checked} {thread_count()}"

    def restore(self, saved: Saved, refuse: Refuse) -> Runner | None:
        """None if the cache no longer has all its kernels."""
        from minifw.backends.cpu.executable import CpuExecutable
        from minifw.codegen.compiler import load

        if not load({symbol: None for table in saved.code.tables for symbol in table.symbols}):
            return None
        self._has_kernels = True
        return CpuExecutable(saved.code, [refuse] * saved.checks)
