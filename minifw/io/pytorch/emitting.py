"""Recorded nodes as Python code that PyTorch runs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from minifw.io.pytorch.facts import facts_of


class Emitter:
    """A view is taken only when something reads it, from a root that may have come out of a net."""

    def __init__(self, inputs: Iterable[Node], with_grad: bool) -> None:
        self.graph = Graph()
        self.copies = {x: self.graph.placeholder(x.name) for x in inputs}
        self._with_grad = with_grad

    def set_grad(self, is_on: bool) -> None:
        if is_on != self._with_grad:
            self.graph.call_function(torch._C._set_grad_enabled, (is_on,))
            self._with_grad = is_on

    def read(self, node: Node) -> Node:
        if node not in self.copies:
            self.run(node)
        return self.copies[node]

    def run(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self.read)
        self.set_grad(facts_of(node).with_grad)
        self.copies[node] = self.graph.create_node("call_function", node.target, args, kwargs, name=node.name)

    def function(self, outputs: Any, with_grad: bool) -> Callable[..., Any]:
        """It leaves gradients enabled or not."""
        results = map_arg(outputs, self.read)
        self.set_grad(with_grad)
        self.graph.output(results)
        forward: Callable[..., Any] = GraphModule(torch.nn.Module(), self.graph).forward
        return forward
