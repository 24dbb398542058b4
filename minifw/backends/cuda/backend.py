"""A GPU's back end."""

import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from minifw.backends import verdicts
from minifw.backends.cuda.gpu import ALIGNMENT, Gpu
from minifw.backends.interface import Executable, Trace
from minifw.backends.values import Value, form_of
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.ragged import RaggedPrimitive
from minifw.refusals import require
from minifw.tensor_types import STRING, Array, TensorType

if TYPE_CHECKING:
    from minifw.compiler.trace.tape import Lowering


class _Copied(Value):
    """A value in memory that was allocated for it alone."""

    __slots__ = ()


class CudaBackend(Gpu):
    algorithms: Collection[str] = ("CUBLAS", "CUDNN", "DEPTHWISE", "DIRECT", "FUSED", "WINDOW")

    def adopt(self, array: Array) -> Value:
        return self._hold(array, copy=False)

    def upload(self, array: Array) -> Value:
        value = self._hold(array, copy=True)
        self.wait()  # because the caller may change the array as soon as this returns
        return value

    def _hold(self, array: Array, copy: bool) -> Value:
        require(array.dtype != STRING, "strings cannot be on a GPU")
        foreign = isinstance(array, self.xp.ndarray) and array.device.id != self.device.number
        if foreign:  # the streams of two GPUs do not wait for each other
            with array.device, self.cuda.Stream.null as source:
                array = self.xp.asarray(array, order="C")
                source.synchronize()
        with self.activate():
            held = (self.xp.array if copy else self.xp.asarray)(array, order="C")
            held = held.copy() if held.data.ptr % ALIGNMENT else held
        if foreign:
            self.wait()
        value = (_Copied if copy else Value)(held, form_of(held.shape, held.dtype, self.device))
        value.address = held.data.ptr
        return value

    def download(self, value: Value) -> NDArray[np.generic]:
        verdicts.hear(wait=True)
        with self.activate():
            return np.asarray(value.data.get(order="C"))

    def call(self, primitive: Primitive[...], *args: Any) -> Array:
        return primitive(self.xp, *args)

    def is_unshared(self, value: Value) -> bool:
        """Every view of a CuPy array holds that array, as its base."""
        return isinstance(value, _Copied) and sys.getrefcount(value.data) == 2  # the value, and the argument

    def writable(self, value: Value) -> Array:
        return value.data

    def borrow(self, given: Any) -> Array:
        """A CuPy view of a DLPack array on this GPU, once the work that the caller has started on it is done."""
        with self.as_current():
            array = self.xp.from_dlpack(given)
            self.cuda.get_current_stream().synchronize()
        return array

    def export(self, value: Value) -> Array:
        """A row-major CuPy copy for a user, ready for use on any stream."""
        self.synchronize()
        with self.as_current():
            array = value.data.copy(order="C")
            self.cuda.get_current_stream().synchronize()
        return array

    def synchronize(self) -> None:
        self.wait()
        verdicts.hear(wait=True)

    # LLVM is loaded only by programs that need it.

    def lowering(self) -> "Lowering":
        from minifw.backends.cuda.lowering import lowering

        return lowering(self, self)

    def compile(self, trace: Trace) -> Executable:
        from minifw.backends.cuda.executable import GpuExecutable

        return GpuExecutable(self, trace, self.lowering())

    def ragged_kernel(
        self, primitive: RaggedPrimitive, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
    ) -> str:
        return "ragged ids on this device"
