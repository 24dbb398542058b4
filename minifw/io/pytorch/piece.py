"""A net as a function of PyTorch's tensors, through which autograd can go back."""

import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import reduce
from operator import attrgetter, or_
from typing import Any

import torch
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from minifw.backends.cpu.halves import Paused
from minifw.backends.registry import backend_for
from minifw.backends.values import Value, Writable
from minifw.io.pytorch.facts import facts_of
from minifw.io.pytorch.piece_nets import Gradients, PieceNet
from minifw.io.pytorch.tensors import as_tensor, as_value, on_pytorchs_threads
from minifw.ops.errors import OperatorError
from minifw.refusals import printable
from minifw.runtime.bound import Scope
from minifw.runtime.bound_net import BoundNet
from minifw.runtime.cutting import cut_into_segments
from minifw.runtime.transfer import to_user
from minifw.system.devices import CPU
from minifw.system.locks import cached_property

logger = logging.getLogger("minifw.torch")

Tensor = torch.Tensor
_version = attrgetter("_version")


class _Weights:
    """The values that are the same in every call, and the net that has them bound."""

    def __init__(self, values: Scope, stamp: Any) -> None:
        self.values = values
        self.stamp = stamp
        self.net: BoundNet | None = None


class Piece:
    """A node's target. The inputs that are `fixed` are taken to change only in ways that PyTorch notices."""

    __name__ = "net"

    def __init__(self, net: PieceNet, fixed: Collection[Node]) -> None:
        self.net = net
        self._learning = [i for i, x in enumerate(net.inputs) if net.with_grad and facts_of(x).needs_grad]
        self._fixed = [i for i, x in enumerate(net.inputs) if x in fixed and i not in self._learning]
        read = set(net.net.external_input)
        self._changing = {x.name: i for i, x in enumerate(net.inputs) if x.name in read and i not in self._fixed}
        self._constants = _Weights({name: backend_for(CPU).adopt(x) for name, x in net.constants.items()}, None)
        self._modules = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
        """By its first weight, those of each module. Modules of one class share a graph."""
        self._dtypes = [facts_of(y).result.dtype for y in net.results]
        self._gradients: dict[Hashable, Gradients] = {}
        self._refused: set[Hashable] = set()

    def _weights(self, args: Sequence[Any]) -> _Weights:
        if not self._fixed:
            return self._constants
        tensors = [args[i] for i in self._fixed]
        try:
            versions = [*map(_version, tensors)]
        except RuntimeError:  # those that were made in inference mode have none
            versions = []
        stamp = [*map(Tensor.data_ptr, tensors)], versions
        weights: _Weights | None = self._modules.get(tensors[0])  # type: ignore[no-untyped-call]
        if weights is None or weights.stamp != stamp:
            values = {self.net.inputs[i].name: as_value(args[i].detach()) for i in self._fixed}
            weights = self._modules[tensors[0]] = _Weights(self._constants.values | values, stamp)
        return weights

    def scope(self, args: Sequence[Any]) -> Scope:
        return self._weights(args).values | {name: as_value(args[i]) for name, i in self._changing.items()}

    def _predict(self, args: Sequence[Any]) -> list[Tensor]:
        weights = self._weights(args)
        if weights.net is None:
            parts = cut_into_segments(self.net.net, at_repeats=True, changing=self._changing)
            weights.net = BoundNet(parts, weights.values, self.net.net.external_output, None)
        scope = weights.net.weights | {name: as_value(args[i]) for name, i in self._changing.items()}
        weights.net.run(scope, {}, [])
        return [as_tensor(_array(scope[y.name]), y.order) for y in self.net.outputs]

    def gradients(self, wanted: int, seeds: tuple[int, ...]) -> Gradients:
        if (wanted, seeds) not in self._gradients:
            self._gradients[wanted, seeds] = self.net.with_gradients(wanted, seeds, self._changing)
        return self._gradients[wanted, seeds]

    def _outputs(self, args: Sequence[Any]) -> list[Tensor]:
        learning = [i for i in self._learning if args[i].requires_grad]
        wanted = sum(1 << i for i in learning)
        seeds = tuple(i for i, y in enumerate(self.net.outputs) if y.sources & wanted)
        if not seeds:
            return self._predict(args)
        step = _Step(self, self.gradients(wanted, seeds), learning)
        outputs: list[Tensor] = []
        results = _Differentiable.apply(step, args, outputs, *(args[i] for i in learning))  # type: ignore[no-untyped-call]
        for i, y in zip(seeds, results, strict=True):
            outputs[i] = y
        return outputs

    def _write_back(self, args: Sequence[Any], values: Sequence[Tensor]) -> None:
        targets = [args[i] for i in self.net.written]
        if any(value.requires_grad for value in values):
            for target, value in zip(targets, values, strict=True):
                target.copy_(value)
        else:
            torch._foreach_copy_(targets, list(values))

    @cached_property
    def _in_pytorch(self) -> Callable[..., Any]:
        return self.net.in_pytorch()

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        """What minifw refuses goes to PyTorch, which either takes it or raises the error that its users know."""
        if self._refused and _sizes(args) in self._refused:
            return self._in_pytorch(*args)  # type: ignore[no-any-return]
        try:
            outputs = on_pytorchs_threads(self._outputs, args)
        except OperatorError as error:
            reason = str(error).partition("\n")[0]
        else:
            if self.net.written:
                self._write_back(args, outputs[len(self._dtypes) :])
            return [y if y.dtype is dtype else y.to(dtype) for y, dtype in zip(outputs, self._dtypes, strict=False)]
        results: Sequence[Tensor] = self._in_pytorch(*args)
        self._refused.add(_sizes(args))
        logger.warning("At these sizes a part of the graph stays in PyTorch: %s", printable(reason))
        return results


def _sizes(args: Sequence[Any]) -> Hashable:
    return tuple(x.shape if isinstance(x, Tensor) else x for x in args)


def _array(y: Value) -> Any:
    return y.data if type(y) is Writable else to_user(y)


class _Step:
    """One forward pass, and what its backward pass needs besides the tensors that autograd saves."""

    def __init__(self, piece: Piece, gradients: Gradients, learning: Sequence[int]) -> None:
        self._piece = piece
        self._gradients = gradients
        self._learning = learning

    def forward(self, args: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the tensors to save: the inputs that are read again, and the net's working memory."""
        net = self._piece.net
        scope = self._piece.scope(args)
        self._plan = plan = self._gradients.net.plan(scope)
        inputs = [scope[name] for name in plan.inputs]
        arrays, paused = plan.halves.start(inputs)
        self._prepared = paused.prepared
        self._steady: dict[int, Value] = {}
        self._saved: list[int] = []
        saved = []
        for position in plan.halves.read_later:
            i = self._piece._changing.get(plan.inputs[position])
            if i is None or not isinstance(args[i], Tensor):
                self._steady[position] = inputs[position]
            else:
                self._saved.append(position)
                saved.append(args[i].clone() if i in net.written else args[i])
        outputs = [as_tensor(array, y.order) for array, y in zip(arrays, net.outputs, strict=True)]
        self._shapes = [outputs[i].shape for i in self._gradients.seeds]
        return outputs, [*saved, *map(torch.from_numpy, paused.arrays)]

    def backward(self, saved: Sequence[Tensor], given: Sequence[Tensor | None], is_last: bool) -> list[Tensor | None]:
        """An input gets no gradient if only outputs that have none follow from it."""
        outputs = [self._piece.net.outputs[i] for i in self._gradients.seeds]
        inputs = self._steady | {position: as_value(x) for position, x in zip(self._saved, saved, strict=False)}
        memory = [(x if is_last else x.clone()).numpy() for x in saved[len(self._saved) :]]
        dys = [
            torch.zeros(shape) if dy is None else dy.to_dense() for dy, shape in zip(given, self._shapes, strict=True)
        ]
        values = [as_value(dy.permute(y.order).contiguous()) for dy, y in zip(dys, outputs, strict=True)]
        arrays = self._plan.halves.resume(inputs, Paused(memory, self._prepared), values)
        reached = reduce(or_, (y.sources for y, dy in zip(outputs, given, strict=True) if dy is not None), 0)
        pairs = zip(self._gradients.gradients.items(), arrays, strict=True)
        found = {i: as_tensor(array, order) for (i, order), array in pairs if reached >> i & 1}
        return [found.get(i) for i in self._learning]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, args: Sequence[Any], outputs: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        """It puts all the outputs into the list, and returns those that have gradients."""
        results, saved = step.forward(args)
        outputs += results
        ctx.step = step
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(results[i] for i in step._gradients.seeds)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the back end minifw has no second derivative, so it refuses create_graph=True. "
                "Call the module that was not compiled for this part of the loss"
            )
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        return None, None, None, *on_pytorchs_threads(ctx.step.backward, ctx.saved_tensors, given, is_last)
