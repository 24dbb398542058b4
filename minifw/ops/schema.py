"""The base class of operators, and the registry that subclassing it fills."""

import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, ClassVar, Literal

from minifw.compiler.trace.hints import Hints
from minifw.compiler.trace.primitives.ragged import RaggedPrimitive
from minifw.ops.arguments import convert, refuse_lone_items, refuse_misspelt
from minifw.ops.errors import OperatorError
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.missing import why_missing
from minifw.proto.arguments import argument_value
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.refusals import Refusal, require
from minifw.system.locks import cached_property
from minifw.tensor_types import Array, TensorType

REGISTRY: dict[str, type["Operator"]] = {}


class Ports:
    """The inputs or outputs of a schema, from text such as "X W b?" or "X+ weight+".

    `?` marks an optional port, of which the last are left out first.
    Ports marked `+` repeat together once or more, and with `*` maybe never.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        words = text.split()
        self.single = [word.rstrip("?") for word in words if word[-1] not in "+*"]
        self.optional = [word[:-1] for word in words if word[-1] == "?"]
        self.repeated = [word[:-1] for word in words if word[-1] in "+*"]
        self.fewest = sum(word[-1] not in "?*" for word in words)

    def names(self, count: int, kind: str = "ports") -> list[str]:
        """The port that each of `count` blobs is connected to."""
        extra = max(count - len(self.single), 0)
        unconnected = extra % len(self.repeated) if self.repeated else extra
        if count < self.fewest or unconnected:
            raise Refusal(f"takes the {kind} ({', '.join(self.text.split())}); got {count}")
        absent = self.optional[count - self.fewest :]
        return [port for port in self.single if port not in absent] + list(islice(cycle(self.repeated), extra))


@dataclass(frozen=True)
class Traits:
    """The keywords of an operator's class statement, which subclasses inherit. Strings list port names."""

    inputs: str = ""
    outputs: str = ""
    in_place: str = ""
    """Pairs `input:output` that may be one blob, or must be with `input=output`. `*` allows any."""
    weights: str = ""
    """Inputs that seldom change, so that a kernel may prepare them once."""
    tables: str = ""
    """Inputs of which it may read only a few rows. They are not widened."""
    ragged: str = ""
    """Ports with a row for each id, whose number may change in every run. It is not traced: see `ragged_primitive`."""
    rows: str = ""
    """Inputs whose rows, along the first axis, it treats apart, as long as the outputs have that axis first too."""
    joined: str = ""
    """Inputs that it only concatenates, so that it is compiled even if some are empty, as a key cache is at first."""
    shape_inputs: str = ""
    """Inputs whose elements the shape rule reads. The definition gets them as NumPy arrays."""
    tensors_or_shapes: str = ""
    """Inputs that are a float tensor, or in its place its shape as int64, whose elements the shape rule gets."""
    constant_outputs: str = ""
    """Outputs whose elements the shape rule gives. The definition may leave them off the end of its list."""
    opaque_inputs: str = ""
    """Inputs that need not be tensors. An operator that runs alone gets an Int8 blob there as an `Int8Tensor`."""
    int8_inputs: str = ""
    """Inputs that must be Int8 blobs. The definition gets their integers, and finds the rest in `Context.inputs`."""
    host: str = ""
    """Ports that are on the CPU wherever the operator runs."""
    any_device: str = ""
    """Inputs that may be on any device."""
    gpu_only: bool = False
    widens: bool = True
    """float16 inputs reach the definition as float32, and its results are rounded back."""
    random: bool = False
    """The definition draws from `Context.uniform` or `Context.random_bits`."""
    effect: bool = False
    """It has side effects. It runs exactly once, with `Context.blobs`."""
    sized_by_data: bool = False
    """Its shapes depend on its inputs' elements, so it has no shape rule, and its definition checks the inputs."""
    loops: bool = False
    """It goes round for as long as its inputs say, however small they are, so only a run may evaluate it."""
    files: bool = False
    """It reads or writes files, so a `Predictor` refuses it."""
    extra_arguments: tuple[str, ...] = ()
    """Prefixes of arguments that it reads from the `OperatorDef` by itself."""
    writes_inputs: bool = False
    """It has side effects, among which may be to give its inputs' blobs new values."""

    @property
    def runs_alone(self) -> bool:
        """It stands between two segments, and its definition runs on real arrays."""
        return self.effect or self.sized_by_data


class Operator:
    """An operator's meaning. A subclass with a public name is registered under it, unless `abstract=True`.

    Annotated attributes are the arguments; those without a default are required. The class keywords are `Traits`.
    """

    traits: ClassVar[Traits] = Traits()
    schema: ClassVar["Schema"]

    def __init_subclass__(cls, abstract: bool = False, name: str = "", **traits: Any) -> None:
        cls.traits = Traits(**vars(cls.traits) | traits) if traits else cls.traits
        cls.schema = Schema(cls)
        name = name or cls.__name__
        if not abstract and not name.startswith("_"):
            taken = REGISTRY.get(name, cls)
            if taken.__module__ != cls.__module__:
                raise ValueError(f"operator {name!r} is already registered by {taken.__module__}")
            REGISTRY[name] = cls

    def __init__(self, definition: OperatorDef) -> None:
        self.n_inputs = len(definition.input)
        self.n_outputs = len(definition.output)
        self.input_ports = self.schema.inputs.names(self.n_inputs, "inputs")
        self.output_ports = self.schema.outputs.names(self.n_outputs, "outputs")
        self.schema.check_in_place(definition, self.input_ports, self.output_ports)
        self.definition = definition
        self._inputs_in: dict[str, list[bool]] = {}
        vars(self).update(self.schema.read(definition))
        for name in self.schema.arguments:
            require(hasattr(self, name), f"argument {name!r} is required")
        self.check()

    def check(self) -> None:
        """Refuse arguments that are wrong whatever the inputs are."""

    @classmethod
    def check_spelling(cls, given: Mapping[str, Any]) -> None:
        """Refuse, as the operator is built in Python, known arguments that would have no effect."""

    def specialise(self, **traits: Any) -> None:
        """Change, from `check`, the traits that depend on this operator's arguments."""
        vars(self)["traits"] = replace(self.traits, **traits)

    def inputs_in(self, ports: str) -> list[bool]:
        """For each input, whether it is one of the ports that a trait lists."""
        if ports not in self._inputs_in:
            listed = ports.split()
            self._inputs_in[ports] = [port in listed for port in self.input_ports]
        return self._inputs_in[ports]

    def infer(self, *inputs: Any, **_: Any) -> Sequence[TensorType]:
        """The shape rule: one `TensorType` per input, to the outputs' types. It refuses every impossible input."""
        raise Refusal("its output shapes are known only once it has run")

    def forward(self, *context_and_inputs: Any, **_: Any) -> Sequence[Array]:
        """The definition: a `Context` and one array per input, to the outputs. It never changes an input."""
        raise NotImplementedError

    def gradient(self, g: GradientMaker) -> Sequence[OperatorDef]:
        """Operators that compute the inputs' gradients from the outputs'."""
        raise Refusal("it has no gradient")

    @property
    def draws(self) -> bool:
        """It is random, and not switched off for a test."""
        return self.traits.random and not getattr(self, "is_test", False)

    @property
    def hints(self) -> Hints:
        """What bears on the choice of kernels for the primitives that it calls."""
        return Hints(is_gradient="dY" in self.input_ports)

    @property
    def shrinks_images(self) -> bool:
        """It slides a window over them with a stride."""
        return False

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("minifw.")

    @property
    def subnets(self) -> Sequence[NetDef]:
        """The nets among its arguments, which it runs through `Context.run_net`."""
        return ()

    @property
    def reads_workspace(self) -> bool:
        """It has side effects, and may use blobs other than its own inputs and outputs."""
        return False

    def updates_rows(self, inputs: Sequence[TensorType | Array]) -> bool:
        """Whether, for such inputs, the definition gives `NewRows` for the outputs that overwrite its `tables`."""
        return False

    @property
    def ragged_primitive(self) -> RaggedPrimitive | None:
        """All that it computes, in the form for which a back end may have a kernel that takes any number of ids."""
        return None

    def mixes_rows(self, inputs: Sequence[TensorType]) -> bool:
        """Whether such inputs are an exception to the trait `rows`."""
        return False

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        """Roughly how many arithmetic operations a run takes, with a multiply-add as two."""
        return max((x.size for x in (*inputs, *outputs)), default=0)


Order = Literal["NCHW", "NHWC"]


class Schema:
    """What can be checked about an `OperatorDef` without its inputs."""

    def __init__(self, operator: type[Operator]) -> None:
        self.operator = operator

    @cached_property
    def inputs(self) -> Ports:
        return Ports(self.operator.traits.inputs)

    @cached_property
    def outputs(self) -> Ports:
        return Ports(self.operator.traits.outputs)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Each argument's annotation."""
        hints = typing.get_type_hints(self.operator)
        return {name: hint for name, hint in hints.items() if typing.get_origin(hint) is not ClassVar}

    def read(self, definition: OperatorDef) -> dict[str, Any]:
        """The values of the known arguments. Others are ignored, because exported nets carry many."""
        values: dict[str, Any] = {}
        for argument in definition.arg:
            if (name := argument.name) in self.arguments:
                value = convert(name, argument_value(argument), self.arguments[name])
                first = values.setdefault(name, value)
                if first is not value and first != value:
                    raise Refusal(f"argument {name!r} is given twice: {first!r:.80} and {value!r:.80}")
        return values

    def check_in_place(self, definition: OperatorDef, inputs: list[str], outputs: list[str]) -> None:
        rules = self.operator.traits.in_place.split()
        require(len(set(definition.output)) == len(outputs), "two of its outputs are the same blob")
        if rules == ["*"]:
            return
        readers: dict[str, list[str]] = {}
        for port, blob in zip(inputs, definition.input, strict=True):
            readers.setdefault(blob, []).append(port)
        for port, blob in zip(outputs, definition.output, strict=True):
            sources = readers.get(blob, [])
            if sources and not any(f"{source}{mark}{port}" in rules for source in sources for mark in ":="):
                raise Refusal(f"output {port} cannot overwrite input {sources[0]}, but both are {blob!r}")
            for source, _, target in (rule.partition("=") for rule in rules):
                if target == port and source in inputs and source not in sources:
                    raise Refusal(f"output {port} must be the same blob as input {source}; got {blob!r}")


class Backward(Operator, abstract=True, in_place="*"):
    """A gradient operator. It may write over its inputs, as it does when the forward operator ran in place."""


class Gapped(Operator, abstract=True):
    """An operator with so many optional inputs that any may be left out. `given` lists those that are not."""

    given: tuple[str, ...] | None = None

    def check(self) -> None:
        super().check()
        if self.given is None:
            return
        ports = self.schema.inputs
        require({*self.given} <= {*ports.optional}, f"given must list some of {ports.optional}; got {self.given}")
        self.input_ports = [port for port in ports.single if port in self.given or port not in ports.optional]
        require(len(self.input_ports) == self.n_inputs, f"it takes {self.input_ports}; got {self.n_inputs} inputs")

    def with_gaps(self, inputs: Sequence[Any]) -> list[Any]:
        """An item for each input of the schema, which is None if that is left out."""
        by_port = dict(zip(self.input_ports, inputs, strict=True))
        return [by_port.get(port) for port in self.schema.inputs.single]


def instantiate(definition: OperatorDef) -> Operator:
    """The operator that `definition` describes, with its arguments read and checked."""
    try:
        if definition.type not in REGISTRY:
            raise Refusal(why_missing(definition.type, REGISTRY))
        return REGISTRY[definition.type](definition)
    except Refusal as refusal:
        raise OperatorError.of(definition, refusal) from None


def check_spelling(definition: OperatorDef) -> None:
    """Refuse, as an operator is built in Python, the arguments that Caffe2 would silently ignore."""
    if operator := REGISTRY.get(definition.type):
        try:
            names = [arg.name for arg in definition.arg if not arg.name.startswith(operator.traits.extra_arguments)]
            refuse_misspelt(names, operator.schema.arguments)
            refuse_lone_items(definition, operator.schema.arguments)
            operator.check_spelling(operator.schema.read(definition))
        except Refusal as refusal:
            raise OperatorError.of(definition, refusal) from None
