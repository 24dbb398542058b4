"""The values of Int8 blobs. Back ends know only their integers, so the runtime marks them with their quantization."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

from minifw import tuning
from minifw.backends.interface import Executable, Run, Runner, Saved
from minifw.backends.stage_info import StageInfo
from minifw.backends.values import Form, Value
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.tensor_types import Quantization

Marks = Mapping[int, Quantization]
"""By position, for those of some outputs that are Int8 blobs."""

V = TypeVar("V", bound=Value)


@lru_cache(maxsize=tuning.REMEMBERED_FORMS)
def marked_form(form: Form, quantization: Quantization) -> Form:
    return replace(form, type=replace(form.type, quantization=quantization))


def marked(value: V, quantization: Quantization | None) -> V:
    """A value that nobody else has seen yet, now as an Int8 blob's. None leaves it plain."""
    if quantization and not value.form.type.quantization:
        value.form = marked_form(value.form, quantization)
    return value


def as_content(data: Any, form: Form) -> Any:
    """The array of a value as those outside the runtime see it, which for an Int8 blob is an `Int8Tensor`."""
    quantization = form.type.quantization
    return Int8Tensor(data, *quantization) if quantization else data


class MarkingRunner(Runner):
    def __init__(self, runner: Runner, marks: Marks) -> None:
        self._runner = runner
        self.marks = marks

    def _marked(self, outputs: Sequence[Value]) -> Sequence[Value]:
        for i, quantization in self.marks.items():
            marked(outputs[i], quantization)
        return outputs

    def run(self, inputs: Sequence[Value]) -> Sequence[Value]:
        return self._marked(self._runner.run(inputs))

    def bind(self, inputs: Sequence[Value], varying: Sequence[int | None]) -> Run:
        run = self._runner.bind(inputs, varying)
        return lambda given: self._marked(run(given))

    def saved(self) -> Saved | None:
        """Without the marks."""
        return self._runner.saved()


class MarkingExecutable(MarkingRunner, Executable):
    _runner: Executable

    def explain(self) -> list[StageInfo]:
        return self._runner.explain()

    def profile(self, inputs: Sequence[Value]) -> tuple[Sequence[Value], list[float]]:
        outputs, seconds = self._runner.profile(inputs)
        return self._marked(outputs), seconds
