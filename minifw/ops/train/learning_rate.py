"""Learning-rate schedules. A policy is a function of the iteration in float64, whose other parameters are arguments."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import INTEGERS, require_single
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require, suggest
from minifw.tensor_types import FLOAT32, FLOAT64, Array, ArrayModule, TensorType

Schedule = Callable[[ArrayModule, Array], Array]

_DEFAULT_WARMUP_ITERS = 10_000_000


def _power(xp: ArrayModule, base: Array, exponent: Array) -> Array:
    """In float32, for which there is a kernel. The arguments of an operator have no more digits."""
    return xp.power(xp.asarray(base, FLOAT32), xp.asarray(exponent, FLOAT32)).astype(FLOAT64)


def _divided(xp: ArrayModule, i: Array, length: int) -> tuple[Array, Array]:
    """The number of whole cycles, and what is left."""
    cycle = xp.floor(i / length)
    return cycle, i - cycle * length


def _step(xp: ArrayModule, i: Array, stepsize: int, gamma: float) -> Array:
    return _power(xp, gamma, xp.floor(i / stepsize))


def _exp(xp: ArrayModule, i: Array, gamma: float) -> Array:
    return _power(xp, gamma, i)


def _inv(xp: ArrayModule, i: Array, gamma: float, power: float) -> Array:
    return _power(xp, 1 + gamma * i, -power)


def _poly(xp: ArrayModule, i: Array, max_iter: int, power: float) -> Array:
    return _power(xp, xp.maximum(1 - i / max_iter, 0), power)


def _linear_warmup(xp: ArrayModule, i: Array, start_multiplier: float = 0, num_iter: int = 0) -> Array:
    return xp.where(i < num_iter, start_multiplier + (1 - start_multiplier) * i / num_iter, 1)


def _constant_warmup(xp: ArrayModule, i: Array, multiplier: float = 0.5, num_iter: int = 0) -> Array:
    return xp.where(i < num_iter, multiplier, 1.0)


def _piece_warmup(
    xp: ArrayModule, i: Array, m1: float = 0.5, n1: int = 0, m2: float = 0.5, n2: int = 0, m3: float = 0.5
) -> Array:
    return xp.where(i < n1, m1, xp.where(i < n2, m2, m3))


def _gate(xp: ArrayModule, i: Array, multiplier_1: float = 1, multiplier_2: float = 1, num_iter: int = 0) -> Array:
    return xp.where(i < num_iter, multiplier_1, multiplier_2)


def _alter(xp: ArrayModule, i: Array, active_period: int, inactive_period: int, active_first: bool = True) -> Array:
    _, phase = _divided(xp, i, active_period + inactive_period)
    return (phase < active_period if active_first else phase >= inactive_period).astype(FLOAT64)


def _hill(
    xp: ArrayModule,
    i: Array,
    num_iter: int,
    gamma: float,
    power: float,
    start_multiplier: float = 0,
    end_multiplier: float = 0,
) -> Array:
    falling = xp.maximum(_inv(xp, i - num_iter, gamma, power), end_multiplier)
    return xp.where(i < num_iter, _linear_warmup(xp, i, start_multiplier, num_iter), falling)


def _slope(
    xp: ArrayModule, i: Array, num_iter_1: int, num_iter_2: int, multiplier_1: float = 0, multiplier_2: float = 0
) -> Array:
    progress = xp.minimum(xp.maximum((i - num_iter_1) / (num_iter_2 - num_iter_1), 0), 1)
    return multiplier_1 + (multiplier_2 - multiplier_1) * progress


def _cyclical(
    xp: ArrayModule, i: Array, base_lr: float, stepsize: int, max_lr: float = 0.005, decay: float = 1
) -> Array:
    cycle, phase = _divided(xp, i, 2 * stepsize)
    height = abs(max_lr / xp.asarray(base_lr)) - 1
    return 1 + height * (1 - abs(phase / stepsize - 1)) * _power(xp, decay, cycle)


def _growing_cycles(xp: ArrayModule, periods: Array, factor: float) -> tuple[Array, Array]:
    """After so many periods: the number of whole cycles, and the share of the next that has passed."""
    growth = 1 + periods * (factor - 1)
    nearest = xp.rint(xp.log(growth.astype(FLOAT32)).astype(FLOAT64) / math.log(factor))
    has_begun = (growth - _power(xp, factor, nearest)) / (factor - 1) >= 0
    cycle = xp.where(has_begun, nearest, nearest - 1)
    return cycle, (growth / _power(xp, factor, cycle) - 1) / (factor - 1)


def _cosine(
    xp: ArrayModule,
    i: Array,
    min_lr: float = 0.1,
    max_lr: float = 0.5,
    period: int = 50,
    t_mult: float = 1,
    lr_shrink: float = 0.99,
) -> Array:
    """Each cycle is `t_mult` times as long as the last, and `lr_shrink` times as high."""
    if t_mult == 1:
        cycle, phase = _divided(xp, i, period)
        progress = phase / period
    else:
        cycle, progress = _growing_cycles(xp, i / period, t_mult)
    angle = (1 - progress) * (math.pi / 2)
    height = xp.sin(angle.astype(FLOAT32)).astype(FLOAT64) ** 2  # (1 + cos(pi * progress)) / 2, without cancellation
    return (min_lr + (max_lr - min_lr) * height) * _power(xp, lr_shrink, cycle)


def _two_warmups(
    xp: ArrayModule,
    i: Array,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: int = _DEFAULT_WARMUP_ITERS,
    linear_warmup_num_iter: int = _DEFAULT_WARMUP_ITERS,
) -> Array:
    since = xp.maximum(i - constant_warmup_num_iter, 0)
    return _linear_warmup(xp, since, start_warmup_multiplier, linear_warmup_num_iter)


POLICIES: dict[str, Callable[..., Array]] = {
    "fixed": lambda xp, i: xp.asarray(1.0),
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

_EXACT_COUNTS = 2.0**53
"""Beyond it, float64 cannot tell where in its period an iteration is."""
_DEFAULTS = {"cyclical_max_lr": 0.05}
POSITIVE = {"stepsize", "max_iter", "period", "active_period", "inactive_period", "gamma", "power", "t_mult"}


def _parameters(policy: str) -> list[inspect.Parameter]:
    return list(inspect.signature(POLICIES[policy]).parameters.values())[2:]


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
            return lambda xp, i: xp.where(i < start, warmups(xp, i), rest(xp, i - start))
        known = [*POLICIES, *AFTER_WARMUPS, "composite"]
        require(self.policy in POLICIES, f"there is no policy {self.policy!r}{suggest(self.policy, known)}")
        return _bind(self.policy, given)

    def _composite(self) -> Schedule:
        lengths = self.sub_policy_num_iters
        require(lengths and min(lengths) > 0, f"sub_policy_num_iters must list lengths above 0; got {lengths}")
        stages = [self._sub_policy(f"sub_policy_{k}_") for k in range(len(lengths))]
        ends = list(accumulate(lengths))

        def schedule(xp: ArrayModule, i: Array) -> Array:
            *earlier, factor = (stage.schedule(xp, i) * stage.lr_scale for stage in stages)
            for own, end in reversed(list(zip(earlier, ends, strict=False))):
                factor = xp.where(
                    i <= end, own, factor
                )  # as in Caffe2, the iteration at its end is still a stage's own
            return factor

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
        xp, count = ctx.on_host(count)
        with np.errstate(all="ignore"):  # a policy computes all its cases, and only one need have a value
            i = count.reshape(()).astype(FLOAT64)
            rate = (self.base_lr * self.schedule(xp, i)).astype(FLOAT32)
        is_defined = (abs(rate) < math.inf) & (abs(i) < _EXACT_COUNTS)
        ctx.insist(is_defined, lambda: f"the policy {self.policy!r} has no value at iteration {count.item()}")
        return [ctx.xp.asarray(rate)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return []


class _SubPolicy(LearningRate):
    """One part of a composite policy."""

    lr_scale: float = 1.0
