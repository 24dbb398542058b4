"""A net's forward and backward pass as one node of PyTorch's autograd."""

from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch

from minifw.backends.cpu.halves import Halves, Paused
from minifw.backends.cpu.prepared import Kept
from minifw.backends.values import Value
from minifw.io.pytorch.piece_nets import Gradients, PieceNet
from minifw.io.pytorch.tensors import as_tensor, as_value, on_pytorchs_threads
from minifw.runtime.bound import Scope

Tensor = torch.Tensor


def _as_it_is_now(x: Any) -> Any:
    """A plan may read an input again that eager mode would not, and which may change, unless it is a weight."""
    is_weight = isinstance(x, torch.nn.Parameter) or (isinstance(x, Tensor) and x.is_leaf and x.requires_grad)
    return x.clone() if isinstance(x, Tensor) and not is_weight else x


class Training:
    """A piece's nets with gradients. `changing` has the position of each input that is not fixed."""

    def __init__(self, net: PieceNet, changing: Mapping[str, int]) -> None:
        self.net = net
        self.changing = changing
        self._known: dict[Hashable, Gradients] = {}

    def gradients(self, wanted: int, seeds: tuple[int, ...]) -> Gradients:
        if (wanted, seeds) not in self._known:
            self._known[wanted, seeds] = self.net.with_gradients(wanted, seeds, self.changing)
        return self._known[wanted, seeds]


class Step:
    """One forward pass, and what its backward pass needs besides the tensors that autograd saves.

    `wanted` has a bit for each input that needs a gradient, and `seeds` are the outputs that follow from those.
    """

    def __init__(self, training: Training, wanted: int, seeds: tuple[int, ...], fixed: Scope) -> None:
        self.seeds = seeds
        self._training = training
        self._net = training.net
        self._wanted = wanted
        self._fixed = fixed
        self._gradients = training.gradients(wanted, seeds)
        self.learning = self._gradients.wanted
        # The forward pass sets these.
        self._halves: Halves
        self._prepared: Kept
        self._shapes: list[torch.Size] = []
        self._saved: list[int] = []
        """The positions, among the plan's inputs, of the tensors that autograd saves."""
        self._unsaved: dict[int, Value] = {}
        self._args: list[Any] = []

    def forward(self, args: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the tensors to save: the inputs that are read again, and the net's working memory."""
        changing = self._training.changing
        scope = self._fixed | {name: as_value(args[i]) for name, i in changing.items()}
        self._halves, names = self._gradients.net.plan(scope)
        inputs = [scope[name] for name in names]
        arrays, paused = self._halves.start(inputs)
        self._prepared = paused.prepared
        self._args = [*map(_as_it_is_now, args)] if self.seeds[1:] else []
        saved = {}
        for position in self._halves.read_later:
            i = changing.get(names[position])
            if i is not None and isinstance(args[i], Tensor):
                saved[position] = self._args[i] if self._args else _as_it_is_now(args[i])
            else:
                self._unsaved[position] = inputs[position]
        self._saved = list(saved)
        outputs = [as_tensor(array, y.order) for array, y in zip(arrays, self._net.outputs, strict=True)]
        self._shapes = [outputs[i].shape for i in self.seeds]
        return outputs, [*saved.values(), *map(torch.from_numpy, paused.arrays)]

    def _resume(self, saved: Sequence[Tensor], given: Sequence[Tensor | None], is_last: bool) -> dict[int, Tensor]:
        inputs = self._unsaved | {position: as_value(x) for position, x in zip(self._saved, saved, strict=False)}
        memory = [(x if is_last else x.clone()).numpy() for x in saved[len(self._saved) :]]
        values = []
        for seed, shape, dy in zip(self.seeds, self._shapes, given, strict=True):
            dense = torch.zeros(shape, dtype=torch.float32) if dy is None else dy.to_dense()
            values.append(as_value(dense.permute(self._net.outputs[seed].order).contiguous()))
        arrays = self._halves.resume(inputs, Paused(memory, self._prepared), values)
        pairs = zip(self._gradients.orders.items(), arrays, strict=True)
        return {i: as_tensor(array, order) for (i, order), array in pairs}

    def backward(self, saved: Sequence[Tensor], given: Sequence[Tensor | None], is_last: bool) -> list[Tensor | None]:
        """An output that the loss did not use gets zeros, and the inputs that only it follows from get nothing.

        Those zeros may meet an infinity, and then the step is done again without that output.
        """
        used = {seed: dy for seed, dy in zip(self.seeds, given, strict=True) if dy is not None}
        found = self._resume(saved, given, is_last) if used else {}
        if len(used) < len(given) and any(dx.sum().isnan() for dx in found.values()):
            again = Step(self._training, self._wanted, tuple(used), self._fixed)
            found = again._resume(again.forward(self._args)[1], list(used.values()), is_last=True)
        if is_last:
            self._args = []
        reached = reduce(or_, (self._net.outputs[seed].sources for seed in used), 0)
        return [found.get(i) if reached >> i & 1 else None for i in self.learning]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, args: Sequence[Any], outputs: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        """It puts all the outputs into the list, and returns those that have gradients."""
        results, saved = step.forward(args)
        outputs += results
        ctx.step = step
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(results[i] for i in step.seeds)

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


def differentiable(step: Step, args: Sequence[Any]) -> list[Tensor]:
    """The outputs, through which autograd can go back."""
    outputs: list[Tensor] = []
    learning = [args[i] for i in step.learning]
    results = _Differentiable.apply(step, args, outputs, *learning)  # type: ignore[no-untyped-call]
    for i, y in zip(step.seeds, results, strict=True):
        outputs[i] = y
    return outputs
