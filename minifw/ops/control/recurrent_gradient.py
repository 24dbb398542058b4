"""Backpropagation through time, for a step that is any net."""

from collections.abc import Iterator, Mapping, Sized
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from minifw.compiler.trace.primitives.recurrence import recur
from minifw.ops.context import Context
from minifw.ops.control.inlining import Inlined, Line, TypedInlined
from minifw.ops.control.stepping import ALL, LAST, Recurrent, Steps, as_sequence, linked, read_links, zeros_of
from minifw.ops.definition import TypedDefinition, output_types
from minifw.ops.math.broadcasting import sum_to
from minifw.ops.math.matmul import FCGradient
from minifw.ops.math.moments import sum_over
from minifw.ops.shape_rules import float_type, require_shape
from minifw.proto.caffe2_pb2 import NetDef
from minifw.refusals import require
from minifw.tensor_types import Array, ArrayModule, TensorType, type_of


class _Product(NamedTuple):
    """An FCGradient in the backward step, whose gradients of the weights are left until all steps are done."""

    line: Line

    @property
    def factors(self) -> tuple[int, int]:
        x, _, dy = self.line.reads
        return x, dy

    @property
    def deferred(self) -> range:
        """The gradients of the weights and the bias. That of X is needed in each step."""
        return self.line.writes[:2]

    def gradients(self, xp: ArrayModule, w: Array, histories: Mapping[int, Array]) -> dict[int, Array]:
        """One product with the rows of all steps is many times faster than a thin one in each."""
        op = self.line.op
        x, dy = (histories[i] for i in self.factors)
        arrays = [x.reshape(len(x) * x.shape[1], *x.shape[2:]), w, dy.reshape(len(dy) * dy.shape[1], *dy.shape[2:])]
        types = [*map(type_of, arrays)]
        dw, db, *_ = TypedDefinition(op, types, output_types(op, types))(xp, arrays)
        return dict(zip(self.deferred, (dw, db), strict=False))


class RecurrentNetworkGradient(Recurrent, inputs="X+", outputs="gradient+"):
    """From the gradients of the `seeded` outputs, and then RecurrentNetwork's inputs and outputs.

    It gives the gradients of the sequences that have a backward link, of the inputs `param`, and of the initial states.
    """

    backward_step_net: NetDef
    backward_link_internal: tuple[str, ...]
    backward_link_external: tuple[str, ...]
    backward_link_offset: tuple[int, ...]
    param: tuple[int, ...] = ()
    param_grads: tuple[str, ...] = ()
    seeded: tuple[int, ...] | None = None
    """By default `outputs_with_grads`."""

    def check(self) -> None:
        self.seeds = self.outputs_with_grads if self.seeded is None else self.seeded
        output_count = len(self.alias_src) + 1
        self.own = slice(len(self.seeds), self.n_inputs - output_count)
        names = self.definition.input[self.own]
        self.input_ports = ["dY"] * len(self.seeds) + self.read_step(names) + ["Y"] * output_count
        require({*self.seeds} <= {*range(len(self.aliases))}, f"it has no outputs {self.seeds} to take gradients of")
        is_whole = all((i, ALL) in self.aliases for i in range(len(self.states)))
        require(is_whole, "each state must be an output with the alias_offset 1")
        fits = len(self.param) == len(self.param_grads) and {*self.param} <= {*range(self.states.stop, len(names))}
        require(fits, f"param must list a shared input for each of {self.param_grads}; got {self.param}")
        links = read_links(self.backward_link_internal, self.backward_link_external, self.backward_link_offset)
        arriving = [linked(links, f"{state}_grad", 1) for state in self.recurrent_states]
        self.both = both = Inlined([*self.step_inputs, *arriving], [*self.step_net.op, *self.backward_step_net.op])
        self.leaving = [both.number_of(linked(links, f"{state}_grad", 0)) for state in self.recurrent_states]
        rows = {i: links.get((f"{name}_grad", 0)) for i, name in enumerate(names[: self.sequence_count])}
        self.row_gradients = {i: both.number_of(name) for i, name in rows.items() if name}
        self.shared_gradients = dict(zip(self.param, map(both.number_of, self.param_grads), strict=True))
        self.sources = [*self.row_gradients, *self.shared_gradients, *self.states]
        require(self.n_outputs == len(self.sources), f"it gives {len(self.sources)} gradients")

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        own = inputs[self.own]
        outputs = self.output_types(own)
        expected = [*(outputs[i] for i in self.seeds), *own, *outputs]
        for name, x, wanted in zip(self.definition.input, inputs, expected, strict=True):
            require(x == wanted, f"blob {name!r} must be {wanted}; got {x}")
        given = self.step_types(own)
        types = self.both.types([*given, *(given[i] for i in self.states)])
        gradients = self.row_gradients | self.shared_gradients | dict(zip(self.states, self.leaving, strict=True))
        for i, number in gradients.items():
            require_shape(f"the gradient of {self.step_inputs[i]!r}", types[number], given[i].shape)
        float_type(*(types[number] for number in gradients.values()), outputs[0])
        return [own[i] for i in self.sources]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        own = inputs[self.own]
        *outputs, saved = inputs[self.own.stop :]
        length = len(own[0])
        count = len(self.states)
        given = self.step_types([*map(type_of, own)])
        step = TypedInlined(self.both, [*given, *(given[i] for i in self.states)])
        kept_types = {i: step.types[i] for i in self.kept(self.both)}
        ends = accumulate(self.saved_sizes([*kept_types.values()], length), initial=0)
        keys, *kept = (saved[start:stop] for start, stop in pairwise(ends))
        kept = [x.reshape(length, *row.shape) for x, row in zip(kept, kept_types.values(), strict=True)]
        steps = Steps(self, xp, own, keys.reshape(self.key_shape(length)))
        after = [outputs[self.aliases.index((i, ALL))] for i in range(count)]
        before = [xp.concatenate([x, y[:-1]])[:length, None] for x, y in zip(steps.first, after, strict=True)]
        last = zeros_of(xp, (given[i] for i in self.states))
        every: dict[int, Array] = {}
        for (i, offset), dy in zip((self.aliases[i] for i in self.seeds), inputs, strict=False):
            if offset == LAST:
                last[i] = last[i] + dy
            else:
                every[i] = every[i] + dy[:, None] if i in every else dy[:, None]
        products = self._products()
        summed = [i for i in self.shared_gradients.values() if not any(i in each.deferred for each in products)]
        factors = [i for each in products for i in each.factors]
        recorded = list(dict.fromkeys([*self.row_gradients.values(), *summed, *factors]))

        def retreat(xp: ArrayModule, carried: list[Array], rows: list[Array]) -> list[Array]:
            take = partial(_taken, iter(rows))
            arguments, step_keys = steps.arguments(take(steps.sequences), take(before))
            known = dict(zip(kept_types, take(kept), strict=True))
            seeds = dict(zip(every, take(every), strict=True))
            arriving = [dy + seeds[i] if i in seeds else dy for i, dy in enumerate(carried)]
            values = step(xp, [*arguments, *arriving], step_keys, known)
            return [values[i] for i in (*self.leaving, *recorded)]

        results = recur(xp, retreat, last, [*steps.sequences, *before, *kept, *every.values()], True)
        histories = dict(zip(recorded, results[count:], strict=True))
        totals = {i: sum_over(histories[i], (0,)) for i in summed}
        for each in products:
            totals |= each.gradients(xp, own[each.line.reads[1]], histories)
        initial = [history[0] if length else dy for history, dy in zip(results, last, strict=False)]
        return [
            *(as_sequence(histories[i]) for i in self.row_gradients.values()),
            *(totals[i] for i in self.shared_gradients.values()),
            *(sum_to(dx, own[i].shape) for i, dx in zip(self.states, initial, strict=True)),
        ]

    def _products(self) -> list[_Product]:
        shared = range(self.states.stop, len(self.step_inputs) - 1)
        lines = [line for line in self.both.lines if isinstance(line.op, FCGradient) and line.op.axis > 0]
        wanted = self.shared_gradients.values()
        return [_Product(line) for line in lines if line.reads[1] in shared and line.writes[0] in wanted]


def _taken(rows: Iterator[Array], like: Sized) -> list[Array]:
    return list(islice(rows, len(like)))
