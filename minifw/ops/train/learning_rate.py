"""Learning-rate schedules. A policy is a function of the iteration, whose other parameters are arguments."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import INTEGERS, require_single
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require, suggest
from minifw.tensor_types import FLOAT32, Array, TensorType

Schedule = Callable[[int], float]

_DEFAULT_WARMUP_ITERS = 10_000_000


def _step(i: int, stepsize: int, gamma: float) -> float:
    return math.pow(gamma, i // stepsize)


def _exp(i: int, gamma: float) -> float:
    return math.pow(gamma, i)


def _inv(i: int, gamma: float, power: float) -> float:
    return math.pow(1 + gamma * i, -power)


def _poly(i: int, max_iter: int, power: float) -> float:
    return math.pow(max(1 - i / max_iter, 0), power)


def _linear_warmup(i: int, start_multiplier: float = 0, num_iter: int = 0) -> float:
    return start_multiplier + (1 - start_multiplier) * i / num_iter if i < num_iter else 1


def _constant_warmup(i: int, multiplier: float = 0.5, num_iter: int = 0) -> float:
    return multiplier if i < num_iter else 1


def _piece_warmup(i: int, m1: float = 0.5, n1: int = 0, m2: float = 0.5, n2: int = 0, m3: float = 0.5) -> float:
    if i < n1:
        return m1
    return m2 if i < n2 else m3


def _gate(i: int, multiplier_1: float = 1, multiplier_2: float = 1, num_iter: int = 0) -> float:
    return multiplier_1 if i < num_iter else multiplier_2


def _alter(i: int, active_period: int, inactive_period: int, active_first: bool = True) -> float:
    phase = i % (active_period + inactive_period)
    return phase < active_period if active_first else phase >= inactive_period


def _hill(
    i: int, num_iter: int, gamma: float, power: float, start_multiplier: float = 0, end_multiplier: float = 0
) -> float:
    if i < num_iter:
        return _linear_warmup(i, start_multiplier, num_iter)
    return max(end_multiplier, _inv(i - num_iter, gamma, power))


def _slope(i: int, num_iter_1: int, num_iter_2: int, multiplier_1: float = 0, multiplier_2: float = 0) -> float:
    progress = min(max((i - num_iter_1) / (num_iter_2 - num_iter_1), 0), 1)
    return multiplier_1 + (multiplier_2 - multiplier_1) * progress


def _cyclical(i: int, base_lr: float, stepsize: int, max_lr: float = 0.005, decay: float = 1) -> float:
    cycle, phase = divmod(i, 2 * stepsize)
    return 1 + (abs(max_lr / base_lr) - 1) * (1 - abs(phase / stepsize - 1)) * math.pow(decay, cycle)


def _cosine(
    i: int, min_lr: float = 0.1, max_lr: float = 0.5, period: int = 50, t_mult: float = 1, lr_shrink: float = 0.99
) -> float:
    """Each cycle is `t_mult` times as long as the last, and `lr_shrink` times as high."""
    if t_mult == 1:
        cycle = i // period
        progress = i % period / period
    else:
        growth = 1 + i / period * (t_mult - 1)
        cycle = math.floor(math.log(growth, t_mult) + 1e-12)
        progress = (growth / t_mult**cycle - 1) / (t_mult - 1)
    return (min_lr + (max_lr - min_lr) * (1 + math.cos(math.pi * progress)) / 2) * math.pow(lr_shrink, cycle)


def _two_warmups(
    i: int,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: int = _DEFAULT_WARMUP_ITERS,
    linear_warmup_num_iter: int = _DEFAULT_WARMUP_ITERS,
) -> float:
    return _linear_warmup(max(i - constant_warmup_num_iter, 0), start_warmup_multiplier, linear_warmup_num_iter)


POLICIES: dict[str, Callable[..., float]] = {
    "fixed": lambda i: 1,
    "step": _step,
    "exp": _exp,
    "inv": _inv,
    "poly": _poly,
    "linearWarmup": _linear_warmup,
    "constantWarmup": _constant_warmup,
    "pieceWarmup": _piece_warmup,
    "constantThenLinearWarmup": _two_warmups,
    "gate": _gate,
    "alter": _alter,
    "hill": _hill,
    "slope": _slope,
    "cyclical": _cyclical,
    "cosine": _cosine,
}
AFTER_WARMUPS = {"compositeCyclical": "cyclical", "compositeCosine": "cosine"}
"""Policies that follow constantThenLinearWarmup with another, whose arguments have its name as a prefix."""

_DEFAULTS = {"cyclical_max_lr": 0.05}
POSITIVE = {"stepsize", "max_iter", "period", "active_period", "inactive_period", "gamma", "power", "t_mult"}


def _parameters(policy: str) -> list[inspect.Parameter]:
    return list(inspect.signature(POLICIES[policy]).parameters.values())[1:]


def _argument(prefix: str, name: str) -> str:
    if name == "base_lr":
        return name
    return "cyclical_step_size" if prefix + name == "cyclical_stepsize" else prefix + name


def _bind(policy: str, given: dict[str, Any], prefix: str = "") -> Schedule:
    """The policy with its parameters set from the arguments."""
    values = {}
    for parameter in _parameters(policy):
        name = _argument(prefix, parameter.name)
        values[parameter.name] = value = given.get(name, parameter.default)
        require(value is not parameter.empty, f"the policy {policy!r} needs the argument {name!r}")
        require(parameter.name not in POSITIVE or value > 0, f"{name} must be above 0; got {value}")
    return partial(POLICIES[policy], **values)


class _PolicyArguments(Operator):
    """Declares every policy's parameters as optional arguments."""


_prefixed = [(name, "") for name in POLICIES] + [(name, f"{name}_") for name in AFTER_WARMUPS.values()]
_declared = {
    _argument(prefix, parameter.name): parameter.annotation | None
    for policy, prefix in _prefixed
    for parameter in _parameters(policy)
    if parameter.name != "base_lr"
}
_PolicyArguments.__annotations__ = _declared
for _name in _declared:
    setattr(_PolicyArguments, _name, None)


class LearningRate(
    _PolicyArguments, inputs="iter", outputs="lr", host="iter", any_device="iter", extra_arguments=("sub_policy_",)
):
    """lr = base_lr * policy(iter). The policies are fixed, step, exp, inv, poly, linearWarmup, constantWarmup,
    pieceWarmup, constantThenLinearWarmup, gate, alter, hill, slope, cyclical, cosine, compositeCyclical,
    compositeCosine and composite, whose stage k has `sub_policy_num_iters[k]` and arguments `sub_policy_<k>_*`."""

    base_lr: float
    policy: str
    sub_policy_num_iters: tuple[int, ...] = ()

    def check(self) -> None:
        self.schedule = self._schedule(vars(self))

    def _schedule(self, given: dict[str, Any]) -> Schedule:
        if self.policy == "composite":
            return self._composite()
        if later := AFTER_WARMUPS.get(self.policy):
            warmups = _bind("constantThenLinearWarmup", given)
            rest = _bind(later, _DEFAULTS | given, f"{later}_")
            start = sum(given.get(f"{kind}_warmup_num_iter", _DEFAULT_WARMUP_ITERS) for kind in ("constant", "linear"))
            return lambda i: warmups(i) if i < start else rest(i - start)
        known = [*POLICIES, *AFTER_WARMUPS, "composite"]
        require(self.policy in POLICIES, f"there is no policy {self.policy!r}{suggest(self.policy, known)}")
        return _bind(self.policy, given)

    def _composite(self) -> Schedule:
        lengths = self.sub_policy_num_iters
        require(lengths and min(lengths) > 0, f"sub_policy_num_iters must list lengths above 0; got {lengths}")
        stages = [self._sub_policy(f"sub_policy_{k}_") for k in range(len(lengths))]
        ends = np.cumsum(lengths[:-1])

        def schedule(i: int) -> float:
            stage = stages[int(ends.searchsorted(i))]  # as in Caffe2, the iteration at a stage's end is still its own
            return stage.schedule(i) * stage.lr_scale

        return schedule

    def _sub_policy(self, prefix: str) -> "_SubPolicy":
        op = OperatorDef(input=self.definition.input, output=self.definition.output)
        for argument in self.definition.arg:
            if argument.name == "base_lr" or argument.name.startswith(prefix):
                op.arg.append(argument)
                op.arg[-1].name = argument.name.removeprefix(prefix)
        try:
            require(all(arg.s != b"composite" for arg in op.arg), "a stage cannot be composite")
            return _SubPolicy(op)
        except Refusal as refusal:
            raise Refusal(f"among the arguments {prefix}*, {refusal}") from None

    def infer(self, count: TensorType) -> list[TensorType]:
        require_single("iter", count, INTEGERS)
        return [TensorType((), FLOAT32)]

    def forward(self, ctx: Context, count: Array) -> list[Array]:
        i = count.item()
        try:
            return [ctx.xp.full((), self.base_lr * self.schedule(i), FLOAT32)]
        except (ArithmeticError, ValueError) as problem:
            raise Refusal(f"the policy {self.policy!r} has no value at iteration {i}: {problem}") from None

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return []


class _SubPolicy(LearningRate):
    """One part of a composite policy."""

    lr_scale: float = 1.0
