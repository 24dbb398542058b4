"""The nets for a run of recorded nodes: one that only predicts, and one with gradients."""

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch.fx import Node

from minifw.core.gradients import GradientRegistry
from minifw.io.building.operator_builder import free_symbols
from minifw.io.building.symbols import Symbol
from minifw.io.mobile_exporter import make_op
from minifw.io.pytorch.emitting import Emitter
from minifw.io.pytorch.facts import SYMBOLIC, facts_of
from minifw.io.pytorch.rules import AtenBuilder, symbol_for
from minifw.io.pytorch.translating import Translator
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import declare_constants
from minifw.proto.nets import leading_to
from minifw.runtime.halves import HalvedNet
from minifw.tensor_types import TensorType
from minifw.workspace.workspace import as_net

Order = tuple[int, ...]


class Output(NamedTuple):
    """A blob that holds a tensor with its axes in the order in which PyTorch has them in memory."""

    name: str
    order: Order
    sources: int
    """The inputs to which it passes gradients, as a bit for each."""


class Gradients(NamedTuple):
    net: HalvedNet
    wanted: list[int]
    """The inputs that need gradients."""
    orders: dict[int, Order]
    """Of those that it gives one for."""


class PieceNet:
    """`results` are those of the nodes that something later reads. The outputs go on with the `written` inputs."""

    def __init__(self, nodes: Sequence[Node], results: Sequence[Node]) -> None:
        self._nodes = nodes
        self.results = results
        self.with_grad = any(facts_of(node).with_grad for node in nodes)
        g = AtenBuilder(())
        translator = Translator(g, lambda x: symbol_for(x.name, facts_of(x).result))
        for node in nodes:
            translator.run(node)
        self.inputs = translator.inputs
        self.written = [i for i, x in enumerate(self.inputs) if x in translator.written]
        self.outputs = []
        symbols = []
        for node in (*results, *(self.inputs[i] for i in self.written)):
            order = facts_of(node).result.order
            y = g.transpose(translator.read(node), order)
            symbols.append(g.passed_on("Copy", y, g.new_name(f"{node.name}/output")))
            self.outputs.append(Output(symbols[-1].name, order, translator.sources(node)))
        free = free_symbols(g.steps, symbols)
        self.constants = {x.name: g.arrays[x] for x in free if x in g.arrays}
        self.net = g.net(g.steps, free, symbols)
        self._declare(free)

    def _declare(self, free: Sequence[Symbol]) -> None:
        """Weights, and the numbers that settings may follow from."""
        steady = {x.name for x in self.inputs if facts_of(x).is_state or isinstance(facts_of(x).result, SYMBOLIC)}
        named = [x for x in free if (x.name in steady or x.name in self.constants) and None not in x.shape]
        declare_constants(self.net, {x.name: TensorType(x.shape, x.dtype) for x in named})

    def with_gradients(self, wanted: int, seeds: Sequence[int], changing: Collection[str]) -> Gradients:
        """`wanted` has a bit for each input that needs a gradient."""
        given = {self.outputs[i].name: f"{self.outputs[i].name}/given" for i in seeds}
        backward, found = GradientRegistry.GetBackwardPass(self.net.op, given)
        last_writer = {name: i for i, op in enumerate(backward) for name in op.output}
        steps = list(enumerate(backward))
        gradients = {}
        names = []
        learning = {i: x for i, x in enumerate(self.inputs) if wanted >> i & 1}
        for i, x in learning.items():
            if dx := found.get(x.name):  # type: ignore[call-overload]
                gradients[i] = order = facts_of(x).result.order
                names.append(f"{x.name}/gradient")
                ordering = make_op("Transpose", [str(dx)], names[-1:], axes=order or None)
                steps.append((last_writer.get(str(dx), -1), ordering))  # while it is in the cache
        net: NetDef = as_net(self.net)
        net.op.extend(make_op("ConstantFill", [y], [dy], value=0.0) for y, dy in given.items())
        net.op.extend(leading_to([op for _, op in sorted(steps, key=itemgetter(0))], names))
        stand_ins = range(len(self.net.op), len(self.net.op) + len(given))
        halved = HalvedNet(net, stand_ins, [y.name for y in self.outputs], names, changing)
        return Gradients(halved, list(learning), gradients)

    def in_pytorch(self) -> Callable[..., Any]:
        """The same work, as a function from the inputs to the results."""
        emitter = Emitter(self.inputs, self.with_grad)
        for node in self._nodes:
            emitter.run(node)
        return emitter.function(tuple(self.results), self.with_grad)
