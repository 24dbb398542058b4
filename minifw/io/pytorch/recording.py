"""Running PyTorch code on tensors without elements, which leaves a graph of ATen operators.

Autograd is switched off, so that an operator such as `linear` arrives whole. One that minifw has no rule for is taken
apart if all its parts have rules.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import takewhile
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from minifw.io.pytorch.decompositions import decomposition_of
from minifw.io.pytorch.facts import (
    SYMBOLIC,
    Constant,
    Facts,
    Formula,
    TensorFacts,
    draw,
    facts_of,
    interrupts,
    is_detached,
    needs_grad,
    root_of,
    share,
)
from minifw.io.pytorch.rules import NO_RULE, arguments_of, gradient_inputs

aten = torch.ops.aten

_SAMPLERS = {aten.bernoulli_.float: "bernoulli_", aten.uniform_.default: "uniform_", aten.normal_.default: "normal_"}
_RESTRIDING = {"unsqueeze_", "squeeze_", "t_", "transpose_", "detach_"}
_NUMBER_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_TAKE_ANY_FLOAT = {"add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne", "full", "scalar_tensor"}
"""Other operators get a float's present value, so that a new one makes PyTorch compile again."""


class CustomGradient(Exception):
    """Only the forward pass of a `torch.autograd.Function` reaches the dispatcher."""


class Unrecordable(Exception):
    """The code does something that would make the facts about its tensors untrue."""


def _only_asks(func: Any) -> bool:
    """Whether it tells something about a tensor, such as its device."""
    results = func._schema.returns
    return bool(results) and not any("Tensor" in str(each.type) for each in results)


def _memory(x: torch.Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _described(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return [_described(item) for item in result]
    return TensorFacts.of(result) if isinstance(result, torch.Tensor) else result


def _written(node: Node) -> list[Node]:
    """Batch norm's schema does not own up to its writes."""
    schema = node.target._schema  # type: ignore[union-attr]
    given = arguments_of(node)
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if "running_mean" in given and (given.get("training") or given.get("use_input_stats")):
        names = ["running_mean", "running_var"]
    return [x for name in names for x in tree_leaves(given[name]) if x is not None]


class Recorder(TorchDispatchMode):
    """`judge` says why a node would have to stay in PyTorch. `around` gives the context for each shape rule."""

    def __init__(
        self,
        shape_env: ShapeEnv,
        judge: Callable[[Node], str | None],
        around: Callable[[Any, Sequence[Any]], AbstractContextManager[Any]] = lambda func, args: nullcontext(),
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self.minds_custom_gradients = True
        self._fake_mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
        self._judge = judge
        self._around = around
        self._nodes: dict[int, tuple[Node, torch.Tensor]] = {}
        """By the identity of each tensor, which it keeps alive."""
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Likewise, the fake tensor for each real one."""
        self._just_made: Any = None
        self._inputs: list[Any] = []
        self._numbers: dict[Any, Node] = {}
        """By their SymPy expressions."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._fake_mode, enable_python_dispatcher(), torch._C._AutoDispatchBelowAutograd(), self:
            self._bind_sizes(self._inputs)
            yield

    def _fake(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
        with _disable_current_modes(), self._fake_mode, enable_python_dispatcher():
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def _like(self, x: Any) -> Any:
        return self._fake(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else x

    def _add(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, name: str) -> Node:
        label = name.removeprefix("aten.").partition(".")[0]
        node = self.graph.create_node("call_function", target, self.nodes_in(tuple(args)), self.nodes_in(kwargs), label)
        node.meta["facts"] = Facts(_described(result), name, torch.is_grad_enabled())
        return node

    def _judged(self, node: Node) -> Node:
        facts_of(node).refusal = self._judge(node)
        return node

    def _bind(self, node: Node, result: Any) -> None:
        """Note that a node gives these tensors and numbers."""
        if isinstance(result, torch.Tensor):
            self._nodes[id(result)] = node, result
        elif isinstance(result, SYMBOLIC):
            self._numbers.setdefault(result.node.expr, node)
        elif isinstance(result, list | tuple):
            whole = facts_of(node)
            for i, item in enumerate(result):
                part = self._add(operator.getitem, [node, i], {}, item, whole.name)
                facts = facts_of(part)
                facts.base = node if whole.base else None
                facts.refusal = whole.refusal
                facts.needs_grad = whole.needs_grad and isinstance(item, torch.Tensor) and item.is_floating_point()
                self._bind(part, item)

    def _bind_sizes(self, result: Any) -> None:
        """Of tensors whose sizes do not follow from earlier ones."""
        for x in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            for axis, size in enumerate(x.shape):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.expr not in self._numbers:
                    self._bind(self._judged(self._add(aten.sym_size.int, [x, axis], {}, size, "size")), size)

    def _number(self, number: Any) -> Any:
        expr = number.node.expr
        kind = _NUMBER_TYPES[type(number)]
        if not expr.free_symbols:
            return kind(expr)
        if expr not in self._numbers:
            formula = Formula(expr, kind)
            if not self._numbers.keys() >= expr.free_symbols:
                raise Unrecordable(f"nothing gives the size {expr}")
            known = [self._numbers[symbol] for symbol in formula.symbols]
            self._numbers[expr] = self._judged(self._add(formula, known, {}, number, "formula"))
        return self._numbers[expr]

    def _stand_in(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or isinstance(x, FakeTensor):
            return x
        if id(x) not in self._stand_ins:
            self._stand_ins[id(x)] = self._constant(x), x
        return self._stand_ins[id(x)][0]

    def _constant(self, real: torch.Tensor, fake: Any = None) -> Any:
        constant = Constant(real, is_kept=fake is None)
        fake = self._like(real) if fake is None else fake
        self._bind(self._judged(self._add(constant, [], {}, fake, "constant")), fake)
        return fake

    def nodes_in(self, values: Any) -> Any:
        """With a node in the place of each tensor and each symbolic number."""

        def node_of(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return self._nodes[id(self._stand_in(x))][0]
            return self._number(x) if isinstance(x, SYMBOLIC) else x

        return map_aggregate(values, node_of)

    def input(
        self, name: str, example: Any, may_need_grad: bool, is_state: bool, shape: list[Any] | None = None
    ) -> Any:
        """What stands for a new input of the graph. With a `shape` it is row-major."""
        if shape is None:
            fake = self._like(example)
        else:
            fake = self._fake(shape, make_contiguous_strides_for(shape), example.dtype, example.device)
        node = self.graph.placeholder(name)
        node.meta["facts"] = Facts(_described(fake), name, needs_grad=may_need_grad, is_state=is_state)
        self._bind(node, fake)
        self._inputs.append(fake)
        return fake

    def opaque(self, call: Callable[..., Any], args: Sequence[Any], example: Any, name: str, reason: str) -> Any:
        """A call that stays in PyTorch as it is, and gives a result like the example."""
        result = map_aggregate(example, self._like)
        node = self._add(call, args, {}, result, name)
        facts = facts_of(node)
        facts.refusal = reason
        facts.is_opaque = not isinstance(result, SYMBOLIC)
        facts.needs_grad = facts.with_grad and facts.is_opaque
        self._bind(node, result)
        self._bind_sizes(result)
        for x in node.all_input_nodes if facts.is_opaque else ():
            share([x, node, *node.users])
        return result

    def _nodes_after(self, node: Node | None) -> list[Node]:
        """From the last one back."""
        return list(takewhile(lambda later: later is not node, reversed(self.graph.nodes)))

    def take_back(self, last_kept: Node | None) -> None:
        """Forget the nodes after one."""
        for node in self._nodes_after(last_kept):
            self.graph.erase_node(node)
        self._numbers = {expr: node for expr, node in self._numbers.items() if not node._erased}
        self._stand_ins = {
            key: pair for key, pair in self._stand_ins.items() if not self._nodes[id(pair[0])][0]._erased
        }

    @property
    def last(self) -> Node | None:
        return next(iter(reversed(self.graph.nodes)), None)

    def _drawn(self, sampler: str, x: torch.Tensor, settings: Sequence[float]) -> torch.Tensor:
        """As a copy of numbers that depend on nothing but sizes. A mask takes a byte for each element."""
        dtype = torch.bool if sampler == "bernoulli_" else x.dtype
        order = TensorFacts.of(x).order
        numbers = torch.empty_permuted(x.shape, order, dtype=dtype)
        node = self._add(draw, [sampler, list(x.shape), order, dtype, *settings], {}, numbers, f"aten.{sampler}")
        self._bind(self._judged(node), numbers)
        with self:
            return x.copy_(numbers)

    def _restrided(self, func: Any, x: torch.Tensor, *settings: Any) -> torch.Tensor:
        """For an operator such as `unsqueeze_`: the tensor becomes a view of what it was."""
        if func._opname not in _RESTRIDING or self.nodes_in(x).op == "placeholder":
            raise Unrecordable(f"{func.overloadpacket} changes what a tensor is")
        with self:
            view = getattr(x, func._opname.removesuffix("_"))(*settings)
        self._nodes[id(x)] = self.nodes_in(view), func(x, *settings)
        return x

    def _taken_apart(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], facts: Facts) -> Any:
        """The result of its decomposition, or `NotImplemented` if that would leave work to PyTorch.

        The operator's refusal then becomes that of the part.
        """
        if decompose := decomposition_of(func):
            before = self.last
            with suppress(Exception), self:  # a decomposition may read elements, or do anything else
                result = decompose(*args, **kwargs)
                staying = [facts_of(node) for node in self._nodes_after(before) if interrupts(node)]
                if result is not NotImplemented and not staying:
                    return result
                if staying and facts.refusal == NO_RULE:
                    facts.refusal = f"for its part {staying[-1].name}, {staying[-1].refusal}"
            self.take_back(before)
        return NotImplemented

    def _operator(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Node:
        """Its node, with what it does to memory and to gradients, and whether it has to stay in PyTorch."""
        node = self._add(func, args, kwargs, result, str(func.overloadpacket))
        facts = facts_of(node)
        facts.writes = _written(node)
        facts.is_in_place = func._schema.is_mutable and func._opname.endswith("_") and facts.writes == [*node.args[:1]]
        tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if tensors and args and isinstance(args[0], torch.Tensor) and not facts.writes:
            facts.base = self.nodes_in(args[0]) if _memory(tensors[0]) == _memory(args[0]) else None
        has_fractions = not tensors or any(x.is_floating_point() or x.is_complex() for x in tensors)
        facts.needs_grad = facts.with_grad and has_fractions and any(map(needs_grad, gradient_inputs(node)))
        unnoticed = [x for x in facts.writes if is_detached(x) or not facts.with_grad]
        if any(facts.needs_grad or facts_of(root_of(x)).needs_grad for x in unnoticed):
            share(unnoticed if any(map(is_detached, unnoticed)) else ())
            facts.refusal = "it changes a tensor without autograd's knowledge"
            return node
        return self._judged(node)

    def _keep(self, node: Node, result: Any) -> None:
        facts = facts_of(node)
        if not facts.is_in_place:
            aliased = [*filter(None, [facts.base]), *facts.writes] if facts.refusal else []
            facts.base = None if aliased else facts.base
            self._bind(node, result)
            share([*aliased, node, *node.users] if aliased else [])
        for x in facts.writes if facts.is_in_place or facts.refusal else ():
            facts_of(root_of(x)).needs_grad |= facts.needs_grad

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """A factory's binding detaches what it returns, which is not a view for all that."""
        if func in (aten.detach.default, aten.detach_.default) and args[0] is self._just_made:
            self._just_made = None
            return args[0]
        result = self._recorded(func, args, kwargs)
        if not _only_asks(func):
            reads_tensors = any(isinstance(x, FakeTensor) for x in tree_leaves(args))
            self._just_made = result if not reads_tensors or func._opname.endswith("_like") else None
        return result

    def _recorded(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._constant(args[0], func(args[0]))
        args, kwargs = tree_map(self._stand_in, (args, kwargs or {}))
        if _only_asks(func):
            return func(*args, **kwargs)
        if func._opname.rstrip("_") not in _TAKE_ANY_FLOAT:
            args, kwargs = tree_map(lambda x: float(x) if isinstance(x, torch.SymFloat) else x, (args, kwargs))
        if self.minds_custom_gradients and not torch._C._is_fwd_grad_enabled():  # as it is within such a function
            raise CustomGradient("it runs a torch.autograd.Function, whose gradient would be lost")
        if func in _SAMPLERS and not kwargs.get("generator"):
            return self._drawn(_SAMPLERS[func], args[0], args[1:])
        if torch.Tag.inplace_view in func.tags:
            return self._restrided(func, *args)
        with self._around(func, args):
            result = func(*args, **kwargs)
        if args and result is args[0] and not func._schema.is_mutable:
            if func is not aten.dropout.default:
                return result
            result = aten.alias(result)  # so that a net keeps a dropout that is switched off
        node = self._operator(func, args, kwargs, result)
        if (facts := facts_of(node)).refusal:
            self.graph.erase_node(node)
            if (parts := self._taken_apart(func, args, kwargs, facts)) is not NotImplemented:
                return parts
            node = self._add(func, args, kwargs, result, facts.name)
            node.meta["facts"] = facts
        self._keep(node, result)
        return result

    def finish(self, outputs: Any) -> Graph:
        self.graph.output(self.nodes_in(outputs))
        return self.graph
