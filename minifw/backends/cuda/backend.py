"""A GPU's back end."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from minifw import tuning
from minifw.backends.cuda.gpu import ALIGNMENT, Gpu
from minifw.backends.interface import Executable, RaggedKernel, Trace
from minifw.backends.values import Value, form_of
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.ragged import RaggedPrimitive, ReduceBags, Reduction, reduce_bags
from minifw.refusals import require
from minifw.system.devices import CPU
from minifw.tensor_types import INT32, INT64, STRING, Array, TensorType

if TYPE_CHECKING:
    from minifw.compiler.trace.tape import Lowering


class _Copied(Value):
    """A value in memory that was allocated for it alone."""

    __slots__ = ()


def _may_be_read_on_host(array: NDArray[Any]) -> bool:
    """Ids, lengths and single numbers, which ragged kernels check."""
    return array.size == 1 or (array.dtype in (INT32, INT64) and array.nbytes <= tuning.GPU_HOST_COPY_BYTES)


class CudaBackend(Gpu):
    algorithms: Collection[str] = ("CUBLAS", "CUDNN", "DEPTHWISE", "DIRECT", "FUSED", "WINDOW")

    def adopt(self, array: Array) -> Value:
        return self._hold(array, copy=False)

    def upload(self, array: Array) -> Value:
        value = self._hold(array, copy=True)
        if isinstance(array, np.ndarray):  # which the caller may change as soon as this returns
            self.synchronize()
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
            self.synchronize()
        value = (_Copied if copy else Value)(held, form_of(held.shape, held.dtype, self.device))
        value.address = held.data.ptr
        if isinstance(array, np.ndarray) and _may_be_read_on_host(array):
            value.prepared = {CPU: array.copy()}
        return value

    def download(self, value: Value) -> NDArray[np.generic]:
        with self.activate():
            return np.asarray(value.data.get(order="C"))

    def call(self, primitive: Primitive[...], *args: Any) -> Array:
        if primitive is reduce_bags and all(x.size for x in (args[1], *args[2].values())):
            return self._reduce_segments(*args)
        return primitive(self.xp, *args)

    def _reduce_segments(self, reduction: Reduction, y: TensorType, given: Mapping[str, Array]) -> Array:
        """On the kernel, which adds in order. The definition's atomic additions would not."""
        from minifw.backends.cuda.ragged import reducing_kernel

        attempt = reducing_kernel(self, ReduceBags(reduction, tuple(given)), y).attempt(len(given["segment_ids"]))
        require(attempt.run(list(map(self.adopt, given.values()))), "its ids were refused")
        return attempt.outputs[0].data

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

    # LLVM is loaded only by programs that need it.

    def lowering(self) -> "Lowering":
        from minifw.backends.cuda.lowering import lowering

        return lowering(self, self)

    def compile(self, trace: Trace) -> Executable:
        from minifw.backends.cuda.executable import GpuExecutable

        return GpuExecutable(self, trace)

    def ragged_kernel(
        self, primitive: RaggedPrimitive, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
    ) -> RaggedKernel | str:
        from minifw.backends.cuda.ragged import ragged_kernel

        return ragged_kernel(self, primitive, inputs, outputs)
