"""RNN, GRU and LSTM over whole sequences, with ONNX's inputs and order of gates."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import islice
from math import prod
from operator import add
from typing import Any, ClassVar, Literal

from minifw.compiler.trace.primitives.recurrence import recur
from minifw.ops.context import Context, checked_indices
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.moments import sum_over
from minifw.ops.nn.cells import Activation, Direction, Pulled, Stepped, gated_step, memory_step, plain_step
from minifw.ops.schema import Backward, Gapped
from minifw.ops.shape_rules import INTEGERS, float_type, require_kind, require_shape
from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, ArrayModule, TensorType

_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "Elu": ("alpha",),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}
"""With the arguments that each takes."""

Given = Mapping[str, Any]
"""The inputs that an operator has, by port."""


class _Recurrent(Gapped, weights="W R B P", loops=True):
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    activations: tuple[str, ...] = ()
    activation_alpha: tuple[float, ...] = ()
    activation_beta: tuple[float, ...] = ()
    clip: float | None = None
    gates: ClassVar[int]
    usual_activations: ClassVar[tuple[str, ...]]
    states: ClassVar[tuple[str, ...]] = ("h",)

    def step(self, xp: ArrayModule, way: Direction, x: Array, states: list[Array]) -> Stepped:
        raise NotImplementedError

    def check(self) -> None:
        super().check()
        require(self.clip is None or self.clip > 0, f"clip must be above 0; got {self.clip}")
        self.are_backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[self.direction]
        usual = self.usual_activations * len(self.are_backwards)
        names = self.activations or usual
        require(len(names) == len(usual), f"activations must have {len(usual)} names; got {names}")
        numbers = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}
        self.functions = [self._activation(name, numbers) for name in names]

    def _activation(self, spelling: str, numbers: dict[str, list[float]]) -> Activation:
        """It takes its arguments from the front of `numbers`, as far as they go."""
        name = next((name for name in _ACTIVATIONS if name.lower() == spelling.lower()), "")
        require(name, f"an activation must be one of {', '.join(_ACTIVATIONS)}; got {spelling!r}")
        arguments = [make_argument(key, numbers[key].pop(0)) for key in _ACTIVATIONS[name] if numbers[key]]
        return Activation.named(name, arguments, self.clip)

    def by_port(self, inputs: Sequence[Any]) -> Given:
        return dict(zip(self.input_ports, inputs, strict=True))

    def output_types(self, given: Given) -> list[TensorType]:
        x = given["X"]
        r = given["R"]
        require(x.ndim == 3 == r.ndim, f"X and R need 3 dimensions; got {x.shape} and {r.shape}")
        length, batch, features = x.shape
        count = len(self.are_backwards)
        hidden = r.shape[2]
        state = (count, batch, hidden)
        shapes = {
            "W": (count, self.gates * hidden, features),
            "R": (count, self.gates * hidden, hidden),
            "B": (count, 2 * self.gates * hidden),
            "lengths": (batch,),
            "P": (count, 3 * hidden),
            "dY": (length, *state),
            **dict.fromkeys(["initial_h", "initial_c", "dY_h", "dY_c"], state),
        }
        for port in given.keys() - {"X"}:
            require_shape(port, given[port], shapes[port])
        if "lengths" in given:
            require_kind("lengths", given["lengths"], INTEGERS)
        dtype = float_type(*(each for port, each in given.items() if port != "lengths"))
        return [TensorType((length, *state), dtype), *[TensorType(state, dtype)] * len(self.states)]

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        x, w, r, *_ = inputs
        return 2 * prod(x.shape[:2]) * (w.size + r.size)


class _Pass:
    """One direction of a recurrent operator, on its inputs."""

    def __init__(self, op: _Recurrent, ctx: Context, given: Given, number: int) -> None:
        self.op = op
        self.xp = xp = ctx.xp
        self.backwards = op.are_backwards[number]
        x = given["X"]
        length, batch, features = x.shape
        _, rows, hidden = given["R"].shape
        biases = given["B"][number] if "B" in given else xp.zeros(2 * rows, x.dtype)
        count = len(op.usual_activations)
        functions = op.functions[number * count : (number + 1) * count]
        peepholes = given["P"][number] if "P" in given else None
        self.way = partial(Direction, given["R"][number], biases[rows:], peepholes, functions)
        self.x = x.reshape(length * batch, features)
        self.w = given["W"][number]
        self.zeros = xp.zeros((batch, hidden), x.dtype)
        ports = [f"initial_{state}" for state in op.states]
        self.first = [given[port][number] if port in given else self.zeros for port in ports]
        self.gates = (self.x @ self.w.T + biases[:rows]).reshape(length, batch, rows)
        self.within: list[Array] = []
        """With lengths, one array that says which steps of which examples count."""
        if "lengths" in given:
            lengths = checked_indices(ctx, "lengths", given["lengths"], length + 1)
            self.within = [xp.arange(length).reshape(length, 1, 1) < lengths.reshape(batch, 1)]
        results = recur(xp, self._forward, self.first, [self.gates, *self.within], self.backwards)
        self.histories = results[: len(self.first)]
        self.products = results[len(self.first) :]

    def _forward(self, xp: ArrayModule, states: list[Array], rows: list[Array]) -> list[Array]:
        x, *within = rows
        products = []

        def record(compute: Callable[[], Array]) -> Array:
            products.append(compute())
            return products[-1]

        stepped, _ = self.op.step(xp, self.way(record), x, states)
        return [*(_masked(xp, within, new, old) for new, old in zip(stepped, states, strict=True)), *products]

    def outputs(self) -> list[Array]:
        last = [_at_end(*pair, self.backwards) for pair in zip(self.histories, self.first, strict=True)]
        return [_masked(self.xp, self.within, self.histories[0], 0), *last]

    def _before_each_step(self, history: Array, first: Array) -> Array:
        parts = [history[1:], first[None]] if self.backwards else [first[None], history[:-1]]
        return self.xp.concatenate(parts) if len(history) else history

    def _steps_back(self, dy: Array, ends: list[Array]) -> Pulled:
        """What each step gives, with a first axis for the time. An array that it gives twice is recorded once."""
        before = [*map(self._before_each_step, self.histories, self.first)]
        sequences = [self.gates, dy, *before, *self.products, *self.within]
        numbers: Pulled

        def retreat(xp: ArrayModule, carried: list[Array], rows: list[Array]) -> list[Array]:
            nonlocal numbers
            x, dy, *others = rows
            rest = iter(others)
            states = list(islice(rest, len(before)))
            _, pull = self.op.step(xp, self.way(lambda _: next(rest)), x, states)
            within = list(rest)
            pulled = pull([_masked(xp, within, each, 0) for each in (carried[0] + dy, *carried[1:])])
            leaving = [_masked(xp, within, new, old) for new, old in zip(pulled.states, carried, strict=True)]
            arrays = [*rows, *leaving]
            numbers = pulled._replace(states=leaving).map(partial(_place_among, arrays))
            return arrays[len(rows) :]

        histories = [*sequences, *recur(self.xp, retreat, ends, sequences, not self.backwards)]
        return numbers.map(histories.__getitem__)

    def gradients(self, dy: Array | None, last: Sequence[Array | None]) -> dict[str, Array]:
        """By the port of each input. Those of the weights are products with the rows of all steps."""
        xp = self.xp
        ends = [self.zeros if each is None else each for each in last]
        pulled = self._steps_back(xp.zeros(self.histories[0].shape, self.zeros.dtype) if dy is None else dy, ends)
        gates = _flat(pulled.gates)
        products = [(_flat(factor), _flat(d_product)) for factor, d_product in pulled.products]
        found = {
            "X": gates @ self.w,
            "W": gates.T @ self.x,
            "R": xp.concatenate([d_product.T @ factor for factor, d_product in products]),
            "B": xp.concatenate([sum_over(terms, (0,)) for terms in (gates, *(d for _, d in products))]),
        }
        for state, history, end in zip(self.op.states, pulled.states, ends, strict=True):
            found[f"initial_{state}"] = _at_end(history, end, not self.backwards)
        return found if pulled.peepholes is None else found | {"P": sum_over(_flat(pulled.peepholes), (0,))}


def _place_among(arrays: list[Array], x: Array) -> int:
    """It is appended if it is not there."""
    if all(other is not x for other in arrays):
        arrays.append(x)
    return next(i for i, other in enumerate(arrays) if other is x)


def _flat(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2])


def _masked(xp: ArrayModule, within: Sequence[Array], inside: Array, outside: Array) -> Array:
    return xp.where(within[0], inside, outside) if within else inside


def _at_end(history: Array, first: Array, backwards: bool) -> Array:
    return history[0 if backwards else -1] if len(history) else first


class _Forward(_Recurrent, inputs="X W R B? lengths? initial_h?", outputs="Y Y_h?"):
    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return self.output_types(self.by_port(inputs))

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        given = self.by_port(inputs)
        ys, *lasts = zip(*(_Pass(self, ctx, given, i).outputs() for i in range(len(self.are_backwards))), strict=True)
        return [_stacked(ctx.xp, ys, 1), *(_stacked(ctx.xp, each, 0) for each in lasts)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        seeds = {f"d{port}": g.dy(i) for i, port in enumerate(self.output_ports) if g.output_gradients[i]}
        outputs = [g.dx(i) for i, port in enumerate(self.input_ports) if port != "lengths"]
        given = [*self.input_ports[3:], *seeds]
        return [g.op(f"{g.definition.type}Gradient", [*g.inputs, *seeds.values()], outputs, given=given)]


def _stacked(xp: ArrayModule, parts: Sequence[Array], axis: int) -> Array:
    first = parts[0]
    return xp.stack(parts, axis=axis) if parts[1:] else first.reshape(*first.shape[:axis], 1, *first.shape[axis:])


class _Gradient(
    Backward, _Recurrent, inputs="X W R B? lengths? initial_h? dY? dY_h?", outputs="gradient+", weights="W R B P"
):
    def check(self) -> None:
        super().check()
        self.sources = [port for port in self.input_ports if port != "lengths" and not port.startswith("dY")]
        require(self.n_outputs == len(self.sources), f"it gives a gradient for each of {self.sources}")

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        self.output_types(given := self.by_port(inputs))
        return [given[port] for port in self.sources]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        given = self.by_port(inputs)
        found = []
        for i in range(len(self.are_backwards)):
            last = [given[port][i] if port in given else None for port in (f"dY_{state}" for state in self.states)]
            found.append(_Pass(self, ctx, given, i).gradients(given["dY"][:, i] if "dY" in given else None, last))
        dx = reduce(add, (each["X"] for each in found)).reshape(given["X"].shape)
        return [dx, *(_stacked(ctx.xp, [each[port] for each in found], 0) for port in self.sources[1:])]


class _Plain(_Recurrent):
    gates = 1
    usual_activations = ("Tanh",)

    def step(self, xp: ArrayModule, way: Direction, x: Array, states: list[Array]) -> Stepped:
        return plain_step(xp, way, x, states[0])


class RNN(_Forward, _Plain):
    """h = f(x @ W.T + h @ R.T + the two halves of B), for each row x of X, which is (time, batch, features).

    Every other input has a first axis for the one or two directions. Y is (time, directions, batch, hidden), and zero
    beyond each example's `lengths`. Y_h is the last h. `given` names the optional inputs, if there are gaps between
    them. f is tanh unless `activations` names another, and `clip` bounds its argument.
    """


class RNNGradient(_Gradient, _Plain):
    """The gradients of RNN's inputs, but for `lengths`."""


class _Gated(_Recurrent):
    linear_before_reset: bool = False
    gates = 3
    usual_activations = ("Sigmoid", "Tanh")

    def step(self, xp: ArrayModule, way: Direction, x: Array, states: list[Array]) -> Stepped:
        return gated_step(xp, way, x, states[0], self.linear_before_reset)


class GRU(_Forward, _Gated):
    """As RNN, with the gates update, reset and candidate in the rows of W, R and B.

    With `linear_before_reset`, as in PyTorch, the reset gate scales h's product, and otherwise h itself.
    """


class GRUGradient(_Gradient, _Gated):
    """The gradients of GRU's inputs, but for `lengths`."""


class _WithMemory(_Recurrent):
    input_forget: bool = False
    gates = 4
    usual_activations = ("Sigmoid", "Tanh", "Tanh")
    states = ("h", "c")

    def step(self, xp: ArrayModule, way: Direction, x: Array, states: list[Array]) -> Stepped:
        return memory_step(xp, way, x, states[0], states[1], self.input_forget)


_LSTM_INPUTS = "X W R B? lengths? initial_h? initial_c? P?"


class LSTM(_Forward, _WithMemory, inputs=_LSTM_INPUTS, outputs="Y Y_h? Y_c?"):
    """As RNN, with a cell c, and the gates input, output, forget and candidate in the rows of W, R and B.

    P has the first three gates' weights on c. With `input_forget`, the forget gate is 1 minus the input gate.
    """


class LSTMGradient(_Gradient, _WithMemory, inputs=f"{_LSTM_INPUTS} dY? dY_h? dY_c?"):
    """The gradients of LSTM's inputs, but for `lengths`."""
