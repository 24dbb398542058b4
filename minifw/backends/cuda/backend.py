"""A GPU's back end."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from minifw.backends.cuda.gpu import Gpu
from minifw.backends.interface import Executable, RaggedKernel, Trace
from minifw.backends.values import Value
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.ragged import RaggedPrimitive, ReduceBags, Reduction, reduce_bags
from minifw.refusals import require
from minifw.tensor_types import Array, TensorType

if TYPE_CHECKING:
    from minifw.compiler.trace.tape import Lowering


class CudaBackend(Gpu):
    algorithms: Collection[str] = ("CUBLAS", "CUDNN", "DEPTHWISE", "DIRECT", "FUSED", "WINDOW")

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
