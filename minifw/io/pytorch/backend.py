"""The back end that `torch.compile(model, backend="minifw")` finds through the package's entry point."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule

from minifw.io.pytorch.capturing import captured
from minifw.io.pytorch.checkpoints import restore_checkpoints
from minifw.io.pytorch.facts import BY_DESIGN, facts_of, interrupts, written_roots
from minifw.io.pytorch.piece import logger
from minifw.io.pytorch.recording import Unrecordable
from minifw.io.pytorch.splitting import split
from minifw.refusals import listed, printable

OPTIONS = ("fixed_weights",)


def _report(graph: Graph) -> None:
    nodes = (node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem)
    stayed = Counter((facts_of(node).name, facts_of(node).refusal) for node in nodes if interrupts(node))
    for (name, reason), count in stayed.items():
        times = f" ({count} times)" if count > 1 else ""
        if reason != BY_DESIGN:
            logger.warning("%s", printable(f"{name} stays in PyTorch{times}: {reason}"))


def _written_inputs(graph: Graph) -> list[int]:
    written = written_roots(graph)
    return [i for i, x in enumerate(graph.find_nodes(op="placeholder")) if x in written]


def _shares_memory(args: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether an input that is written may be another one too. The graph was recorded as if they were all apart."""
    memory = [x.untyped_storage()._cdata if isinstance(x, torch.Tensor) else None for x in args]
    counts = Counter(memory)
    return any(counts[memory[i]] > 1 for i in written)


def compile_graph(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's ways, and means nothing here."""
    options = options or {}
    if unknown := options.keys() - OPTIONS:
        raise ValueError(f"the back end minifw has the option {listed(OPTIONS)}; got {listed(sorted(unknown))}")

    @cache
    def in_pytorch(reason: str) -> Callable[..., Any]:
        logger.warning("A whole graph stays in PyTorch: %s", printable(reason))
        return module.forward

    restore_checkpoints(module, partial(compile_graph, options=options))
    try:
        graph, held, leaves_grad = captured(module, examples)
    except Unrecordable as problem:
        return in_pytorch(str(problem))
    function = split(graph, torch.is_grad_enabled(), leaves_grad, bool(options.get("fixed_weights")))
    _report(graph)
    if torch.is_autocast_enabled("cpu"):  # whose casts are in the graph
        function = torch.autocast("cpu", enabled=False)(function)
    written = _written_inputs(graph)

    def run(*args: Any) -> Any:
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return in_pytorch("it is called under forward-mode differentiation or a transform of torch.func")(*args)
        if written and _shares_memory([*args, *held], written):
            return in_pytorch("it changes an input that shares its memory with another")(*args)
        return function(*args, *held)

    return run
