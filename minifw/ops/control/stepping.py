"""What RecurrentNetwork and its gradient share: the step net, and how it is linked to their inputs."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

from minifw.ops.control.inlining import Inlined
from minifw.ops.control.subnets import refuse_deep_nesting
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import float_type
from minifw.proto.caffe2_pb2 import NetDef
from minifw.refusals import require
from minifw.tensor_types import INT32, UINT32, Array, ArrayModule, Shape, TensorType, type_of, widened

ALL = 1
LAST = -1
"""The values of `alias_offset`."""

_KEY_RANGE = 2**24
"""A key is kept as two floats, which are whole multiples of one over this."""

Links = Mapping[tuple[str, int], str]
"""From a blob with a row for each step, and 0 for this step's row or 1 for the next, to the step's name for that."""


def read_links(internal: Sequence[str], external: Sequence[str], offsets: Sequence[int]) -> Links:
    counts = len(internal), len(external), len(offsets)
    require(len(set(counts)) == 1, f"the three lists of links must be equally long; got {counts}")
    return dict(zip(zip(external, offsets, strict=True), internal, strict=True))


def linked(links: Links, external: str, offset: int) -> str:
    require((external, offset) in links, f"it needs a link to {external!r} at the offset {offset}")
    return links[external, offset]


class Recurrent(Operator, abstract=True, weights="shared", loops=True):
    step_net: NetDef
    recurrent_states: tuple[str, ...]
    initial_recurrent_state_ids: tuple[int, ...]
    link_internal: tuple[str, ...]
    link_external: tuple[str, ...]
    link_offset: tuple[int, ...]
    link_window: tuple[int, ...] = ()
    alias_src: tuple[str, ...]
    alias_dst: tuple[str, ...] = ()  # the names of the outputs, again
    alias_offset: tuple[int, ...]
    timestep: str = "timestep"
    outputs_with_grads: tuple[int, ...] = ()

    def read_step(self, names: Sequence[str]) -> list[str]:
        """From the names of the layer's inputs. Returns their ports."""
        refuse_deep_nesting(self.definition, "step_net", "backward_step_net")
        ids = self.initial_recurrent_state_ids
        self.sequence_count = first = min(ids, default=0)
        fits = first > 0 and ids == tuple(range(first, len(names)))[: len(self.recurrent_states)]
        require(fits, f"the sequences must come first, and then an initial value for each state; got the ids {ids}")
        require({*self.link_window} <= {1}, f"a link_window other than 1 is not supported; got {self.link_window}")
        fits = len(self.alias_src) == len(self.alias_offset) and {*self.alias_src} <= {*self.recurrent_states}
        require(fits, f"alias_src must name a state for each alias_offset; got {self.alias_src}")
        require({*self.alias_offset} <= {ALL, LAST}, f"alias_offset must be 1 or -1; got {self.alias_offset}")
        self.aliases = list(zip(map(self.recurrent_states.index, self.alias_src), self.alias_offset, strict=True))
        """For each output, the number of a state and which of its rows."""
        links = read_links(self.link_internal, self.link_external, self.link_offset)
        self.states = range(first, first + len(ids))
        self.step_inputs = [
            *(linked(links, name, 0) for name in (*names[:first], *self.recurrent_states)),
            *names[self.states.stop :],
            self.timestep,
        ]
        require(len({*self.step_inputs}) == len(self.step_inputs), f"the step's inputs repeat: {self.step_inputs}")
        written = {name for op in self.step_net.op if op.type != "StopGradient" for name in op.output}
        lost = sorted(written.intersection(names[self.states.stop :]))
        require(not lost, f"the step overwrites {lost}, which all steps share; make a state of what changes")
        self.new_states = [linked(links, name, 1) for name in self.recurrent_states]
        self.step = Inlined(self.step_inputs, self.step_net.op)
        self.results = [*map(self.step.number_of, self.new_states)]
        self.random_count = sum(line.op.traits.random for line in self.step.lines)
        return ["sequence"] * first + ["initial"] * len(ids) + ["shared"] * (len(names) - self.states.stop)

    def kept(self, net: Inlined) -> list[int]:
        """In a net that starts with the step, the values that the gradient does not compute again: the products."""
        lines = net.lines[: len(self.step.lines)] if self.outputs_with_grads else []
        return [line.writes[0] for line in lines if line.op.definition.type == "FC"]

    @property
    def is_built_in(self) -> bool:
        return all(line.op.is_built_in for line in self.step.lines)

    def step_types(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        """Of what one step reads, from those of the layer's inputs."""
        sequences = inputs[: self.sequence_count]
        shapes = [x.shape for x in sequences]
        agree = len(shapes[0]) >= 2 and all(shape[:1] == shapes[0][:1] for shape in shapes)
        require(agree, f"the sequences must be (time, batch, ...), with one length; got {shapes}")
        dtype = float_type(*(inputs[i] for i in self.states))
        return [
            *(TensorType((1, *x.shape[1:]), x.dtype) for x in sequences),
            *(TensorType(_state_shape(inputs[i].shape, shapes[0][1]), dtype) for i in self.states),
            *inputs[self.states.stop :],
            TensorType((1,), INT32),
        ]

    def output_types(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        types = self.step.types(self.step_types(inputs))
        for name, before, after in zip(self.new_states, self.states, self.results, strict=True):
            require(types[after] == types[before], f"state {name!r} must stay {types[before]}; got {types[after]}")
        length = inputs[0].shape[0]
        states = [types[i] for i in self.states]
        kept = [types[i] for i in self.kept(self.step)]
        dtype = float_type(*states, *kept)
        histories = [TensorType((length, *x.shape[1:]), dtype) for x in states]
        saved = TensorType((sum(self.saved_sizes(kept, length)),), widened(dtype))
        return [*(histories[i] if offset == ALL else states[i] for i, offset in self.aliases), saved]

    def key_shape(self, length: int) -> Shape:
        return length, max(self.random_count, 1), 2

    def saved_sizes(self, kept: Sequence[TensorType], length: int) -> list[int]:
        """Of the parts of the last output: the keys, and the history of each kept value."""
        return [prod(self.key_shape(length)), *(length * x.size for x in kept)]

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        own = [x for x, port in zip(inputs, self.input_ports, strict=True) if port in ("sequence", "initial", "shared")]
        types = self.step.types(self.step_types(own))
        lines = self.step.lines
        return own[0].shape[0] * sum(op.work([types[i] for i in xs], [types[i] for i in ys]) for op, xs, ys in lines)


def _state_shape(initial: Shape, batch: int) -> Shape:
    """An initial state is one row for all examples, or has a row for each, with or without a leading 1."""
    shape = (1, batch, *(initial[2:] or initial[-1:]))
    fits = initial and shape[-len(initial) :] == initial
    require(fits, f"an initial state must be (size,), ({batch}, size) or (1, {batch}, ...); got {initial}")
    return shape


class Steps:
    """The layer's inputs, as the loop over time takes them."""

    def __init__(self, op: Recurrent, xp: ArrayModule, inputs: Sequence[Array], keys: Array) -> None:
        self.types = op.step_types([*map(type_of, inputs)])
        self.length = len(inputs[0])
        self.first = [xp.broadcast_to(inputs[i], self.types[i].shape) for i in op.states]
        self._shared = inputs[op.states.stop :]
        timesteps = xp.arange(self.length, dtype=INT32).reshape(self.length, 1)
        sequences = [x[:, None] for x in inputs[: op.sequence_count]]
        self.sequences = [*sequences, timesteps, (keys * _KEY_RANGE).astype(UINT32)]

    def arguments(self, rows: Sequence[Array], states: Sequence[Array]) -> tuple[list[Array], Array]:
        """The step's inputs and its keys, from a row of each of `sequences`."""
        *own, timestep, keys = rows
        return [*own, *states, *self._shared, timestep], keys

    def last(self, history: Array, first: Array) -> Array:
        return history[-1] if self.length else first


def zeros_of(xp: ArrayModule, types: Iterable[TensorType]) -> list[Array]:
    return [xp.zeros(x.shape, x.dtype) for x in types]


def as_sequence(history: Array) -> Array:
    """Each step's row has a leading 1 of its own."""
    return history[:, 0]
