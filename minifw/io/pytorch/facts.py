"""What is known of each node of a recorded graph, and the nodes that are not ATen's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import sympy
import torch
from numpy.typing import NDArray
from torch.fx import Graph, Node
from torch.utils._python_dispatch import _disable_current_modes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


BY_DESIGN = "it loses nothing there"
"""The refusal of a node that stays in PyTorch although no user need hear of it."""


def hint(number: Any) -> Any:
    """The value that a number has for the example inputs. It is None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def is_plain(x: torch.Tensor) -> bool:
    """Whether it is a dense tensor on the CPU, whose memory holds its elements as they are."""
    return x.device.type == "cpu" and x.layout == torch.strided and not (x.is_neg() or x.is_nested)


class TensorFacts(NamedTuple):
    shape: tuple[Any, ...]
    """Integers, and a `SymInt` for each size that may change."""
    dtype: torch.dtype
    order: tuple[int, ...]
    """Its axes from the outermost in memory to the innermost."""
    is_plain: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> "TensorFacts":
        steps = [hint(step) or 0 for step in x.stride()]
        order = sorted(range(x.ndim), key=lambda axis: (-steps[axis], hint(x.shape[axis]) == 1))
        return cls(tuple(x.shape), x.dtype, tuple(order), is_plain(x))

    @property
    def is_empty(self) -> bool:
        return 0 in map(hint, self.shape)


@dataclass(eq=False)
class Facts:
    result: Any
    """`TensorFacts`, a list of those, or a symbolic number. An operator that works in place has its target's."""
    name: str
    """Of the operator, for the user."""
    with_grad: bool = True
    """Whether gradients were enabled."""
    base: Node | None = None
    """The node of which it is a view."""
    writes: Sequence[Node] = ()
    is_in_place: bool = False
    """It writes its first argument, and gives nothing new."""
    needs_grad: bool = False
    """A gradient may flow back through it. A later write can make that so."""
    refusal: str | None = None
    """Why it stays in PyTorch."""
    is_opaque: bool = False
    """It was not looked into, so it may do anything to its arguments."""
    is_state: bool = False
    """It is a parameter or a buffer."""
    is_shared: bool = False
    """Another root may have the same memory, in a way that only PyTorch knows."""

    @property
    def tensors(self) -> list[TensorFacts]:
        return [x for x in as_list(self.result) if isinstance(x, TensorFacts)]


def as_list(results: Any) -> list[Any]:
    return results if isinstance(results, list) else [results]


def facts_of(node: Node) -> Facts:
    facts: Facts = node.meta["facts"]
    return facts


def view_chain(node: Node) -> Iterator[Node]:
    """The node, and all that it is a view of."""
    yield node
    while base := facts_of(node).base:
        yield (node := base)


def root_of(node: Node) -> Node:
    """The node that made a tensor's memory."""
    *_, root = view_chain(node)
    return root


def written_roots(graph: Graph) -> set[Node]:
    calls = (node for node in graph.nodes if node.op == "call_function")
    return {root_of(x) for node in calls for x in facts_of(node).writes}


def share(nodes: Iterable[Node]) -> None:
    """Any write to their memory may give them all a gradient, and a detached view one of its own."""
    for node in nodes:
        for view in [view for view in view_chain(node) if view.target is torch.ops.aten.detach.default]:
            make_root(view)
        facts = facts_of(root_of(node))
        facts.is_shared = True
        facts.needs_grad |= any(x.dtype.is_floating_point for x in facts.tensors)


def make_root(view: Node) -> None:
    """Let PyTorch take a view, so that it is a tensor with a history of its own."""
    facts = facts_of(view)
    if base := facts.base:
        facts.base = None
        facts.refusal = BY_DESIGN
        share([base, view])


def is_detached(node: Node) -> bool:
    """Whether it is a view that passes no gradient to its root."""
    *views, _ = view_chain(node)
    return any(view.target is torch.ops.aten.detach.default or not facts_of(view).with_grad for view in views)


def needs_grad(node: Node) -> bool:
    return facts_of(root_of(node)).needs_grad and not is_detached(node)


def interrupts(node: Node) -> bool:
    """Whether it stays in PyTorch and works on tensors. Any other that stays can run ahead of a net."""
    facts = facts_of(node)
    is_number = isinstance(facts.result, SYMBOLIC)
    reads_elements = any(not x.is_empty for each in node.all_input_nodes for x in facts_of(each).tensors)
    return bool(facts.refusal) and reads_elements and not is_number


class Formula:
    """A node's target: a number that follows from others, such as a size from the sizes of the inputs."""

    __name__ = "formula"

    def __init__(self, expr: sympy.Basic, kind: type) -> None:
        self.expr = expr
        self.symbols = sorted(expr.free_symbols, key=str)
        self._kind = kind
        self._remembered = lru_cache(self._evaluate)

    def _evaluate(self, *values: float) -> Any:
        return self._kind(self.expr.xreplace(dict(zip(self.symbols, map(sympy.sympify, values), strict=True))))

    def __call__(self, *values: float) -> Any:
        return self._remembered(*values)


class Constant:
    """A node's target: a tensor that the module made from Python's numbers, or that it keeps outside its state."""

    __name__ = "constant"

    def __init__(self, tensor: torch.Tensor, is_kept: bool = False) -> None:
        self._tensor = tensor
        self.is_kept = is_kept

    @property
    def elements(self) -> NDArray[Any]:
        with _disable_current_modes():
            copy = self._tensor.detach().clone()
            return (copy.float() if copy.dtype == torch.bfloat16 else copy).numpy()

    def __call__(self) -> torch.Tensor:
        return self._tensor.clone()


def draw(sampler: str, shape: Sequence[int], order: tuple[int, ...], dtype: torch.dtype, *settings: float) -> Any:
    """A node's target: what an in-place sampler leaves in a tensor of that layout, which it need not wait for."""
    return getattr(torch.empty_permuted(shape, order, dtype=dtype), sampler)(*settings)
