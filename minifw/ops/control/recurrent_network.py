"""Caffe2's recurrent layer, whose step is any net. The step is traced into the same loop over time as LSTM's."""

from typing import Any

from minifw.compiler.trace.primitives.recurrence import recur
from minifw.ops.context import Context
from minifw.ops.control.differentiating import Backpropagated
from minifw.ops.control.inlining import TypedInlined
from minifw.ops.control.stepping import ALL, Recurrent, Steps, as_sequence
from minifw.ops.gradient_maker import GradientMaker
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, Array, ArrayModule, TensorType


class RecurrentNetwork(Recurrent, inputs="X+", outputs="Y+"):
    """Runs `step_net` on each row of some sequences, which are (time, batch, ...). `rnn_cell` builds it.

    The inputs are the sequences, the initial states, and what every step shares. The `link_*` lists give the step's
    names for a row of a sequence, and for a state before it (offset 0) and after it (1). The outputs are the states
    in `alias_src`, after every step (offset 1) or after the last (-1), and lastly what the gradient needs.
    """

    def check(self) -> None:
        self.input_ports = self.read_step(self.definition.input)
        require(self.n_outputs == len(self.aliases) + 1, f"it gives {len(self.aliases) + 1} outputs")
        self.specialise(random=any(line.op.draws for line in self.step.lines))

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return self.output_types(inputs)

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        shape = self.key_shape(len(inputs[0]))
        keys = ctx.uniform(shape) if self.traits.random else xp.zeros(shape, FLOAT32)
        steps = Steps(self, xp, inputs, keys)
        step = TypedInlined(self.step, steps.types)
        count = len(self.states)
        kept = self.kept(self.step)

        def advance(xp: ArrayModule, carried: list[Array], rows: list[Array]) -> list[Array]:
            values = step(xp, *steps.arguments(rows, carried), {})
            return [values[i] for i in (*self.results, *kept)]

        histories = recur(xp, advance, steps.first, steps.sequences, False)
        outputs = [
            as_sequence(histories[i]) if offset == ALL else steps.last(histories[i], steps.first[i])
            for i, offset in self.aliases
        ]
        saved = [keys.astype(steps.first[0].dtype), *histories[count:]]
        return [*outputs, xp.concatenate([x.ravel() for x in saved])]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        """With the arguments that Caffe2 gives its own, so that a stored training net runs too."""
        step = NetDef(op=self.step_net.op, external_input=self.step_inputs, external_output=self.new_states)
        passed = Backpropagated(g, step, range(len(self.states)))
        sequences = sorted(passed.reached.intersection(range(self.sequence_count)))
        shared = sorted(passed.reached.intersection(range(self.states.stop, self.n_inputs)))
        sources = [*sequences, *shared, *self.states]
        backward = passed.backward(sources)
        found = dict(zip(sources, backward.external_output, strict=True))
        links = [(found[i], f"{g.inputs[i]}_grad", 0) for i in sequences]
        for i, state, seed in zip(self.states, self.recurrent_states, backward.external_input, strict=True):
            links += [(seed, f"{state}_grad", 1), (found[i], f"{state}_grad", 0)]
        names = "backward_link_internal", "backward_link_external", "backward_link_offset"
        arguments: dict[str, Any] = dict(zip(names, zip(*links, strict=True), strict=True))
        arguments |= {"backward_step_net": backward, "param": shared, "param_grads": [found[i] for i in shared]}
        seeded = [i for i in range(len(self.aliases)) if g.output_gradients[i]]
        inputs = [*map(g.dy, seeded), *g.inputs, *g.outputs]
        return [g.op("RecurrentNetworkGradient", inputs, [*map(g.dx, sources)], seeded=seeded, **arguments)]
