"""A net as a function of PyTorch's tensors, through which autograd can go back."""

import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from minifw.backends.registry import backend_for
from minifw.backends.values import Value, Writable
from minifw.io.pytorch.differentiating import Step, Training, differentiable
from minifw.io.pytorch.facts import facts_of
from minifw.io.pytorch.piece_nets import PieceNet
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
    """A node's target. The inputs that are `fixed` are prepared again only if PyTorch counts a change to them."""

    __name__ = "net"

    def __init__(self, net: PieceNet, fixed: Collection[Node]) -> None:
        self.net = net
        self._learning = [i for i, x in enumerate(net.inputs) if net.with_grad and facts_of(x).needs_grad]
        self._fixed = [i for i, x in enumerate(net.inputs) if x in fixed and i not in self._learning]
        read = set(net.net.external_input)
        self._changing = {x.name: i for i, x in enumerate(net.inputs) if x.name in read and i not in self._fixed}
        self._constants = _Weights({name: backend_for(CPU).adopt(x) for name, x in net.constants.items()}, None)
        self._modules = WeakIdKeyDictionary()
        """By its first weight, those of each module. Modules of one class share a graph."""
        self._dtypes = [facts_of(y).result.dtype for y in net.results]
        self._training = Training(net, self._changing)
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
        weights: _Weights | None = self._modules.get(tensors[0])
        if weights is None or weights.stamp != stamp:
            values = {self.net.inputs[i].name: as_value(args[i].detach()) for i in self._fixed}
            weights = self._modules[tensors[0]] = _Weights(self._constants.values | values, stamp)
        return weights

    def _predict(self, args: Sequence[Any]) -> list[Tensor]:
        weights = self._weights(args)
        if weights.net is None:
            parts = cut_into_segments(self.net.net, at_repeats=True, changing=self._changing)
            weights.net = BoundNet(parts, weights.values, self.net.net.external_output, None)
        scope = weights.net.weights | {name: as_value(args[i]) for name, i in self._changing.items()}
        weights.net.run(scope, {}, [])
        return [as_tensor(_array(scope[y.name]), y.order) for y in self.net.outputs]

    def _outputs(self, args: Sequence[Any]) -> list[Tensor]:
        wanted = sum(1 << i for i in self._learning if args[i].requires_grad)
        seeds = tuple(i for i, y in enumerate(self.net.outputs) if y.sources & wanted)
        if not seeds:
            return self._predict(args)
        return differentiable(Step(self._training, wanted, seeds, self._weights(args).values), args)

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
