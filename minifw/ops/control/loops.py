"""Running a net again and again."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minifw.ops.context import Context
from minifw.ops.control.differentiating import Differentiated
from minifw.ops.control.repeatable import repeatable
from minifw.ops.control.subnets import Nesting, check_subnet, truth
from minifw.ops.gradient_maker import GradientMaker
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.refusals import require
from minifw.system.time_limit import in_time
from minifw.tensor_types import INT64, Array, ArrayModule

_LEADING = 2
"""The inputs before those that a loop carries: of the operator the trip count, of its body the iteration's number,
and of both the condition."""


class _Looping(Nesting, any_device="trip_count condition X", loops=True):
    body: NetDef
    carried: int

    def check_body(self, inputs: int) -> None:
        super().check()
        most = min(inputs - _LEADING, len(self.body.external_output) - 1)
        require(0 <= self.carried <= most, f"carried must be from 0 to {most}; got {self.carried}")
        check_subnet("body", self.body, inputs, len(self.body.external_output))

    def iterations(self, ctx: Context, inputs: Sequence[Array]) -> Iterator[tuple[list[Array], list[Array]]]:
        """What the body is given each time, and what it gives after its condition."""
        trip_count, condition, *rest = inputs
        is_count = trip_count.dtype.kind in "iu" and trip_count.size == 1
        require(is_count, f"trip_count must be one integer; got {trip_count.dtype} {trip_count.shape}")
        for number in in_time(range(trip_count.item())):
            if not truth("condition", condition):
                return
            given = [np.array(number, INT64), condition, *rest]
            condition, *results = self.run(ctx, 0, given, inputs, number)
            yield given, results
            rest[: self.carried] = results[: self.carried]


class Loop(_Looping, inputs="trip_count condition X*", outputs="Y*"):
    """Runs `body` at most `trip_count` times, for as long as the condition holds.

    The body takes the number of the iteration, the condition and the inputs X. It gives the next condition, new values
    for the first `carried` of X, and then any further tensors. The outputs are the last of those values, and each
    further tensor of all iterations, stacked. If there are none, the net `empty` gives those.
    """

    empty: NetDef | None = None

    def check(self) -> None:
        self.check_body(self.n_inputs)
        check_subnet("body", self.body, self.n_inputs, 1 + self.n_outputs)
        if self.empty is not None:
            check_subnet("empty", self.empty, 0, self.n_outputs - self.carried)

    @property
    def subnets(self) -> Sequence[NetDef]:
        return (self.body,) if self.empty is None else (self.body, self.empty)

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        last = list(inputs[_LEADING : _LEADING + self.carried])
        rows = []
        for _, results in self.iterations(ctx, inputs):
            last = results[: self.carried]
            if stacked := results[self.carried :]:
                rows.append(stacked)
        if rows or self.n_outputs == self.carried:
            return [*last, *(_stacked(ctx.xp, column) for column in zip(*rows, strict=True))]
        require(self.empty is not None, "it ran no iteration, and has no net 'empty' to give the stacked outputs")
        return [*last, *self.run(ctx, 1, [], inputs)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        seeded = [i for i, dy in enumerate(g.output_gradients) if dy]
        stacked = [i for i in seeded if i >= self.carried]
        carried: list[int] = []
        grown = [i for i in seeded if i < self.carried]
        while True:  # a value whose gradient one iteration gives is a seed for the iteration before
            carried = grown
            body = Differentiated(g, self.body, [1 + i for i in (*carried, *stacked)])
            reached = [i - _LEADING for i in body.reached if i >= _LEADING]
            if (grown := sorted({*carried, *(i for i in reached if i < self.carried)})) == carried:
                break
        if not (sources := sorted({*carried, *reached})):
            return []
        inputs = [*map(g.x, range(self.n_inputs)), *map(g.dy, seeded)]
        positions = [_LEADING + i for i in sources]
        arguments: dict[str, Any] = {"gradient_body": body.net(positions), "seeded": seeded, "sources": sources}
        return [g.op("LoopGradient", inputs, [*map(g.dx, positions)], body=repeatable(self.body), **arguments)]


def _stacked(xp: ArrayModule, rows: Sequence[Array]) -> Array:
    kinds = [f"{dtype} {shape}" for dtype, shape in dict.fromkeys((row.dtype, row.shape) for row in rows)]
    require(len(kinds) == 1, f"what the iterations give to be stacked must agree; got {' and '.join(kinds[:2])}")
    return xp.stack(rows)


class LoopGradient(_Looping, inputs="trip_count condition X*", outputs="gradient+"):
    """The gradients of the `sources` among a Loop's X. After those come the gradients of its `seeded` outputs.

    It runs the loop again, and then `gradient_body` for each iteration from the last. That takes the body's inputs,
    the gradients of the carried sources, and a row of each stacked output's.
    """

    gradient_body: NetDef
    seeded: tuple[int, ...]
    sources: tuple[int, ...]

    def check(self) -> None:
        self.own_inputs = self.n_inputs - len(self.seeded)
        self.check_body(self.own_inputs)
        fits = list(self.sources) == sorted({*self.sources} & {*range(self.own_inputs - _LEADING)})
        require(
            fits and len(self.sources) == self.n_outputs, f"sources must list an X for each output; got {self.sources}"
        )
        seeds = sum(i < self.carried for i in self.sources) + sum(i >= self.carried for i in self.seeded)
        check_subnet("gradient_body", self.gradient_body, self.own_inputs + seeds, self.n_outputs)

    @property
    def subnets(self) -> Sequence[NetDef]:
        return self.body, self.gradient_body

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        own = inputs[: self.own_inputs]
        seeds = dict(zip(self.seeded, inputs[self.own_inputs :], strict=True))
        iterations = list(self.iterations(ctx, own))
        last = iterations[-1][1] if iterations else own[_LEADING:]
        carried = [seeds[i] if i in seeds else xp.zeros_like(last[i]) for i in self.sources if i < self.carried]
        totals = [xp.zeros_like(own[_LEADING + i]) for i in self.sources[len(carried) :]]
        for number, (given, _) in in_time(reversed(list(enumerate(iterations)))):
            rows = [dy[number] for i, dy in seeds.items() if i >= self.carried]
            results = self.run(ctx, 1, [*given, *carried, *rows], inputs, number)
            carried = results[: len(carried)]
            totals = [total + part for total, part in zip(totals, results[len(carried) :], strict=True)]
        return [*carried, *totals]
