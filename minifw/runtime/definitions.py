"""Running one operator's definition, on any device."""

import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from minifw import tuning
from minifw.backends.interface import Backend, Executable
from minifw.backends.registry import backend_for
from minifw.backends.stage_info import DEFINITION, StageInfo
from minifw.backends.values import OPAQUE_FORM, Value
from minifw.ops.definition import TypedDefinition, known_elements
from minifw.refusals import Refusal
from minifw.runtime.graph import Node
from minifw.runtime.int8_values import marked
from minifw.system import blas
from minifw.system.devices import CPU
from minifw.system.locks import cached_property
from minifw.tensor_types import OPAQUE, Array, TensorType


class Definition(TypedDefinition):
    """Of one node. It takes an array for each of `node.reads`."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.call.op, [x.type for x in node.inputs], [y.type for y in node.outputs])
        self.node = node

    @cached_property
    def _stills_blas(self) -> bool:
        return self.node.call.device == CPU and int(self.node.work) in tuning.ONE_THREAD_WORK

    def evaluate(self, backend: Backend, arrays: list[Array]) -> list[Array]:
        """On real arrays."""
        if self._stills_blas:
            with blas.on_one_thread():
                return self(backend.xp, arrays)
        return self(backend.xp, arrays)

    def fail(self, problem: Exception) -> NoReturn:
        """Raise what went wrong in the definition as its operator's error."""
        if isinstance(problem, Refusal):
            raise self.node.error(problem) from None
        kind = "out of memory" if isinstance(problem, MemoryError) else type(problem).__name__
        raise self.node.error(f"{kind}: {problem}") from problem


def known_value(x: TensorType) -> Value:
    """On the CPU, of a tensor whose elements planning has found."""
    return marked(backend_for(CPU).adopt(known_elements(x)), x.quantization)


def _row_major(x: Value) -> Array:
    """NumPy's order of sums follows the layout, on which a result must not depend."""
    if x.form.strides is None:
        return x.data
    with backend_for(x.form.device).activate():  # which is not the operator's, if that copies between GPUs
        return x.data.copy(order="C")


class Interpreted(Executable):
    """The executable of one node that is not compiled."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.definition = Definition(node)
        try:
            self.backend = backend_for(node.call.device)
        except RuntimeError as problem:
            raise node.error(problem) from None
        self.homes = [None if y.type is OPAQUE else backend_for(y.device) for y in node.outputs]

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        return self.run_with(inputs, self.value_of)

    def run_with(self, inputs: Sequence[Value], value_of: Callable[[int, Array], Value]) -> list[Value]:
        try:
            with self.backend.activate():
                results = self.definition.evaluate(self.backend, [_row_major(x) for x in inputs])
                return [value_of(i, y) for i, y in enumerate(results)]
        except Exception as problem:
            self.definition.fail(problem)

    def value_of(self, i: int, y: Array) -> Value:
        """Of the definition's result for one output."""
        if home := self.homes[i]:
            return marked(home.adopt(y), self.node.outputs[i].type.quantization)
        return Value(y, OPAQUE_FORM)

    def explain(self) -> list[StageInfo]:
        call = self.node.call
        line = StageInfo(
            (call.definition.type,),
            tuple(call.outputs[:1]),
            DEFINITION,
            detail="" if call.device == CPU else f"CuPy on {call.device}",
            memory=sum(y.type.nbytes for y in self.node.outputs),
            work=self.node.work,
            arithmetic=self.node.work,
        )
        return [line]

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[float]]:
        start = time.perf_counter()
        outputs = self.run(inputs)
        self.backend.synchronize()
        return outputs, [time.perf_counter() - start]
