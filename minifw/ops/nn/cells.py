"""One step of an RNN, a GRU or an LSTM, with the way back through it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, cast

from minifw.ops.math.unary import Unary
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import Argument, OperatorDef
from minifw.tensor_types import Array, ArrayModule

Slope = Callable[[Array], Array]
"""From the gradient of a function's result to that of its argument."""


class Activation(NamedTuple):
    op: Unary
    clip: float | None
    """The bound on the size of its argument."""

    @classmethod
    def named(cls, name: str, arguments: Sequence[Argument] = (), clip: float | None = None) -> Self:
        op = REGISTRY[name](OperatorDef(type=name, input=["x"], output=["y"], arg=arguments))
        return cls(cast(Unary, op), clip)

    def __call__(self, xp: ArrayModule, x: Array) -> tuple[Array, Slope]:
        bounded = x if self.clip is None else xp.minimum(xp.maximum(x, -self.clip), self.clip)
        y = self.op.f(xp, bounded)

        def slope(dy: Array) -> Array:
            by_port = {"X": bounded, "Y": y, "dY": dy}
            dx = self.op.df(xp, *(by_port[port] for port in self.op.reads.split()))
            return dx if self.clip is None else xp.where(bounded == x, dx, 0)

        return y, slope


class Direction(NamedTuple):
    """What the steps in one direction share."""

    r: Array
    """The weights on the hidden state, with the rows of each gate in turn."""
    bias: Array
    peepholes: Array | None
    activations: Sequence[Activation]
    note: Callable[[Callable[[], Array]], Array]
    """Each product with R goes through it. The forward pass records them, and the backward pass reads them."""

    def product(self, h: Array, gates: slice = slice(None)) -> Array:
        return self.note(lambda: h @ self.r[gates].T + self.bias[gates])

    def totals(self, h: Array, x: Array) -> Array:
        return self.note(lambda: h @ self.r.T + self.bias + x)


class Pulled(NamedTuple):
    """The gradients that one step gives."""

    states: list[Array]
    gates: Array
    """Of its row of X @ W.T."""
    products: list[tuple[Array, Array]]
    """For each product with rows of R, in their order: the other factor, and the gradient of the result."""
    peepholes: Array | None = None
    """A row for each example."""

    def map(self, f: Callable[[Array], Array]) -> "Pulled":
        products = [(f(factor), f(d_product)) for factor, d_product in self.products]
        peepholes = None if self.peepholes is None else f(self.peepholes)
        return Pulled([*map(f, self.states)], f(self.gates), products, peepholes)


Stepped = tuple[list[Array], Callable[[list[Array]], Pulled]]
"""The new states, and the function of their gradients."""


def split_gates(x: Array, count: int) -> list[Array]:
    size = x.shape[-1] // count
    return [x[..., i * size : (i + 1) * size] for i in range(count)]


def plain_step(xp: ArrayModule, way: Direction, x: Array, h: Array) -> Stepped:
    new, slope = way.activations[0](xp, way.totals(h, x))

    def pull(gradients: list[Array]) -> Pulled:
        dz = slope(gradients[0])
        return Pulled([dz @ way.r], dz, [(h, dz)])

    return [new], pull


def gated_unit(
    xp: ArrayModule, activations: Sequence[Activation], z_update: Array, z_candidate: Array, h: Array
) -> tuple[Array, Callable[[Array], tuple[Array, Array, Array]]]:
    """A GRU's new state from the sums for two gates, and the way back to those and to h."""
    f, g = activations
    update, update_slope = f(xp, z_update)
    candidate, candidate_slope = g(xp, z_candidate)

    def pull(dh: Array) -> tuple[Array, Array, Array]:
        return update_slope(dh * (h - candidate)), candidate_slope(dh * (1 - update)), dh * update

    return (1 - update) * candidate + update * h, pull


def gated_step(xp: ArrayModule, way: Direction, x: Array, h: Array, linear_before_reset: bool) -> Stepped:
    """A GRU's, with the gates update, reset and candidate."""
    first_two = slice(2 * h.shape[1])
    third = slice(first_two.stop, None)
    x_update, x_reset, x_candidate = split_gates(x, 3)
    products = split_gates(way.product(h), 3) if linear_before_reset else split_gates(way.product(h, first_two), 2)
    reset, reset_slope = way.activations[0](xp, products[1] + x_reset)
    recalled = reset * products[2] if linear_before_reset else way.product(reset * h, third)
    new, pull_unit = gated_unit(xp, way.activations, products[0] + x_update, recalled + x_candidate, h)

    def pull(gradients: list[Array]) -> Pulled:
        d_update, d_candidate, dh = pull_unit(gradients[0])
        if linear_before_reset:
            d_reset = reset_slope(d_candidate * products[2])
            d_products = xp.concatenate([d_update, d_reset, d_candidate * reset], axis=1)
            through = d_products @ way.r
            pairs = [(h, d_products)]
        else:
            d_factor = d_candidate @ way.r[third]
            d_reset = reset_slope(d_factor * h)
            d_products = xp.concatenate([d_update, d_reset], axis=1)
            through = d_products @ way.r[first_two] + d_factor * reset
            pairs = [(h, d_products), (reset * h, d_candidate)]
        return Pulled([through + dh], xp.concatenate([d_update, d_reset, d_candidate], axis=1), pairs)

    return [new], pull


def memory_unit(
    xp: ArrayModule,
    activations: Sequence[Activation],
    totals: Sequence[Array],
    c: Array,
    peepholes: Array | None = None,
    input_forget: bool = False,
) -> tuple[list[Array], Callable[[Array, Array], tuple[list[Array], Array]]]:
    """An LSTM's new h and c, and the way back to the `totals` and to c.

    The totals are for the gates input, output, forget and candidate. The first three may peep at the cell.
    """
    f, g, squash = activations
    z_input, z_output, z_forget, z_candidate = totals

    def peeping(total: Array, gate: int, seen: Array) -> Array:
        return total if peepholes is None else total + split_gates(peepholes, 3)[gate] * seen

    admit, input_slope = f(xp, peeping(z_input, 0, c))
    keep, forget_slope = (1 - admit, xp.zeros_like) if input_forget else f(xp, peeping(z_forget, 2, c))
    candidate, candidate_slope = g(xp, z_candidate)
    cell = keep * c + admit * candidate
    show, output_slope = f(xp, peeping(z_output, 1, cell))
    squashed, cell_slope = squash._replace(clip=None)(xp, cell)

    def pull(dh: Array, dc: Array) -> tuple[list[Array], Array]:
        d_output = output_slope(dh * squashed)
        d_cell = peeping(dc + cell_slope(dh * show), 1, d_output)
        d_input = input_slope(d_cell * (candidate - c if input_forget else candidate))
        d_forget = forget_slope(d_cell * c)
        d_totals = [d_input, d_output, d_forget, candidate_slope(d_cell * admit)]
        return d_totals, peeping(peeping(d_cell * keep, 0, d_input), 2, d_forget)

    return [show * squashed, cell], pull


def memory_step(xp: ArrayModule, way: Direction, x: Array, h: Array, c: Array, input_forget: bool) -> Stepped:
    totals = split_gates(way.totals(h, x), 4)
    states, pull_unit = memory_unit(xp, way.activations, totals, c, way.peepholes, input_forget)

    def pull(gradients: list[Array]) -> Pulled:
        d_totals, dc = pull_unit(*gradients)
        dz = xp.concatenate(d_totals, axis=1)
        pulled = Pulled([dz @ way.r, dc], dz, [(h, dz)])
        if way.peepholes is None:
            return pulled
        d_input, d_output, d_forget, _ = d_totals
        return pulled._replace(peepholes=xp.concatenate([d_input * c, d_output * states[1], d_forget * c], axis=1))

    return states, pull
