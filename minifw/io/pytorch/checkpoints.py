"""Activation checkpoints within a graph.

Dynamo leaves a tag for Inductor in their place. Run as it is, that would draw other dropout masks in the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


class Checkpointed:
    """A node's target."""

    __name__ = "checkpoint"

    def __init__(self, body: GraphModule, compiler: Compiler) -> None:
        self._body = body
        self._compiler = compiler
        self._run: Callable[..., Any] = body

    def compile(self) -> None:
        """With the gradients and the autocast that are in force now."""
        examples = [x.meta["example_value"] for x in self._body.graph.find_nodes(op="placeholder")]
        self._run = self._compiler(self._body, examples)

    def __call__(self, *args: Any) -> Any:
        return checkpoint(self._run, *args, use_reentrant=False)


def restore_checkpoints(module: GraphModule, compiler: Compiler) -> None:
    """In a module and in the bodies of its nodes."""
    for inner in (each for each in module.modules() if isinstance(each, GraphModule)):
        tags = inner.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint)
        for tag in tags:
            body, *args = tag.args
            with inner.graph.inserting_before(tag):
                call = inner.graph.call_function(Checkpointed(getattr(inner, body.target), compiler), tuple(args))
            tag.replace_all_uses_with(call, propagate_meta=True)
            inner.graph.erase_node(tag)
        if tags:
            inner.recompile()
