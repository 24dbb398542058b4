"""The dataflow graph of a run of operators: each write to a blob is a tensor of its own, with a known type."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from minifw.backends.values import Form, form_of
from minifw.compiler.trace.hints import Hints
from minifw.ops.errors import OperatorError
from minifw.ops.schema import Operator, instantiate
from minifw.proto.caffe2_pb2 import DeviceOption, OperatorDef
from minifw.proto.devices import device_of
from minifw.proto.precision import BFLOAT16_ENGINE
from minifw.refusals import Refusal, require
from minifw.system.devices import CPU, Device
from minifw.system.locks import cached_property
from minifw.tensor_types import OPAQUE, STRING, Shape, TensorType


class Call:
    """One operator of a net, checked as far as it can be without its inputs.

    `anywhere` ignores its device, for those who only want its shapes.
    """

    def __init__(self, definition: OperatorDef, default: DeviceOption | None = None, anywhere: bool = False) -> None:
        self.definition = definition
        self.op: Operator = instantiate(definition)
        self.inputs = list(definition.input)
        self.outputs = list(definition.output)
        self.writes = list(dict.fromkeys(self.outputs + self.inputs)) if self.op.traits.writes_inputs else self.outputs
        """The blobs that may have new values afterwards."""
        self.inputs_in = self.op.inputs_in
        tables = compress(self.inputs, self.inputs_in(self.op.traits.tables))
        self.updated_tables = [name for name in tables if name in self.outputs]
        self.engines = [engine.strip() for engine in definition.engine.split(",")]
        self.is_evaluated = False
        """It leads from shapes and constants to a setting, so it runs as a plan is made."""
        self.sees_ids = False
        """Their number may change from run to run, so it is a segment of its own, and is not traced."""
        self.is_ragged = False
        """It sees ids, and its shape rule needs only its inputs' forms, so that a new number needs no new plan."""
        self.counted: set[str] = set()
        """Its inputs whose sizes may depend on data."""
        self.accepted: list[Form] | None = None
        """Of an operator that runs alone, the inputs that last passed `check_inputs`."""
        self.option = option = DeviceOption()
        for layer in (default, definition.device_option):
            if layer is not None:
                option.MergeFrom(layer)
        self.seed = option.random_seed if option.HasField("random_seed") else None
        try:
            self.device = CPU if anywhere else device_of(option)
            require(anywhere or self.device != CPU or not self.op.traits.gpu_only, "it needs a CUDA device option")
        except (RuntimeError, Refusal) as problem:
            raise OperatorError.of(definition, problem) from None

    @cached_property
    def hints(self) -> Hints:
        """For the choice of its kernels."""
        engines = tuple(self.engines)
        return self.op.hints._replace(
            algorithms=engines, allows_tf32="TENSORCORE" in engines, allows_bfloat16=BFLOAT16_ENGINE in engines
        )

    @property
    def shape_inputs(self) -> list[str]:
        """The blobs whose elements the shape rule reads."""
        return list(compress(self.inputs, self.inputs_in(self.op.traits.shape_inputs)))

    @property
    def tensors_or_shapes(self) -> list[str]:
        return list(compress(self.inputs, self.inputs_in(self.op.traits.tensors_or_shapes)))

    @property
    def per_id(self) -> set[str]:
        """The blobs at its `ragged` ports."""
        op = self.op
        ports = zip((*self.inputs, *self.outputs), (*op.input_ports, *op.output_ports), strict=True)
        return {name for name, port in ports if port in op.traits.ragged.split()}

    @property
    def described(self) -> list[str]:
        """The blobs whose elements a plan depends on."""
        return self.inputs if self.is_evaluated else self.shape_inputs

    @property
    def counts(self) -> bool:
        """It takes its outputs' sizes from its inputs' elements, and not from a net of its own."""
        return self.op.traits.sized_by_data and not self.op.subnets

    @property
    def is_pure(self) -> bool:
        """It has a shape rule, its outputs follow from its inputs alone, and planning may evaluate it."""
        traits = self.op.traits
        return not (traits.runs_alone or traits.random or traits.ragged or traits.loops or self.updated_tables)

    def device_at(self, port: str) -> Device:
        return self.device if self.device == CPU or port not in self.op.traits.host.split() else CPU

    def check_inputs(self, inputs: Sequence["Tensor | Form"]) -> None:
        """Refuse an input that is on the wrong device, or that is the wrong kind of blob."""
        traits = self.op.traits
        for name, port, x in zip(self.inputs, self.op.input_ports, inputs, strict=True):
            if x.type.quantization or traits.int8_inputs:
                self.check_int8(name, port, x.type)
            if x.type.dtype is OPAQUE.dtype:
                require(port in traits.opaque_inputs.split(), f"blob {name!r} is not a tensor")
            elif x.device != (wanted := self.device_at(port)):
                if port in f"{traits.shape_inputs} {traits.any_device}".split():
                    continue
                require(x.type.dtype != STRING, f"blob {name!r} holds strings, which cannot be on a GPU")
                copy = "CopyCPUToGPU" if x.device == CPU else "CopyGPUToCPU" if wanted == CPU else "Copy"
                raise Refusal(f"blob {name!r} is on {x.device} but is needed on {wanted}; use {copy}")

    def check_int8(self, name: str, port: str, x: TensorType) -> None:
        """Refuse an Int8 blob in place of a plain tensor, and the reverse."""
        traits = self.op.traits
        if port in traits.int8_inputs.split():
            require(x.quantization, f"blob {name!r} is not an Int8 blob, but {port} takes one; use Int8Quantize")
        elif x.quantization and port not in traits.opaque_inputs.split():
            raise Refusal(f"blob {name!r} is an Int8 blob, but {port} takes a plain tensor; use Int8Dequantize")


@dataclass(eq=False, slots=True)
class Tensor:
    name: str
    type: TensorType
    device: Device
    strides: Shape | None = None
    """The private layout, which the executable that writes the tensor chooses."""
    row_major: bool = False
    """It goes straight to a user, so a private layout would only put off the copy."""
    steady: bool = False
    """It comes from outside and the net never writes it, so what is prepared from it can be kept."""
    is_constant: bool = False
    """The net declares it to be a weight, whichever operator reads it."""
    remembered: bool = False
    """A recipe keeps its value, to compute other tensors from."""

    @property
    def form(self) -> Form:
        return form_of(self.type.shape, self.type.dtype, self.device, self.strides)


@dataclass(eq=False, slots=True)
class Node:
    call: Call
    inputs: list[Tensor]
    outputs: list[Tensor]
    updates_rows: bool = False
    """Its definition gives only the changed rows of its tables."""
    key: Tensor | None = None
    """The random key, for an operator that needs one."""
    choices: list[Any] | None = None
    """What its first tracing settled that bears on rounding. Every later one follows them."""

    @property
    def reads(self) -> list[Tensor]:
        return [*self.inputs, self.key] if self.key else self.inputs

    @property
    def is_known(self) -> bool:
        """Planning has found the elements of all its outputs, so a run has nothing to do for it."""
        return all(y.type.value is not None for y in self.outputs)

    @property
    def work(self) -> int:
        if self.is_known:
            return 0
        return self.call.op.work([x.type for x in self.inputs], [y.type for y in self.outputs])

    def error(self, problem: object) -> OperatorError:
        return OperatorError.of(self.call.definition, problem, [x.type for x in self.inputs])
