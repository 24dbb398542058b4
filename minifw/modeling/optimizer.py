"""Optimizers: they append to a model's net the operators that update its parameters from their gradients."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

from minifw.core import BlobReference, DataType, DeviceOption, DeviceScope, GradientSlice, NameScope, Net
from minifw.core.reference import ScopedBlobReference
from minifw.core.scope import CurrentDeviceScope
from minifw.modeling.model_helper import ModelHelper
from minifw.ops.schema import REGISTRY
from minifw.proto import caffe2_pb2
from minifw.refusals import suggest

_instances: Counter[str] = Counter()


def reset_optimizer_instance_count() -> None:
    """Number the optimizers, and so their blobs, from 0 again."""
    _instances.clear()


def _values(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, GradientSlice) else gradient


def _device() -> caffe2_pb2.DeviceOption:
    return CurrentDeviceScope() or DeviceOption(caffe2_pb2.CPU)


def _gradients(model: ModelHelper, params: Iterable[Any]) -> Iterator[tuple[BlobReference, Any]]:
    """Each parameter that has a gradient, and that gradient, within the scope of the device that computes it."""
    gradients = model.get_param_to_grad(params)
    writers = {name: op for op in model.net.Proto().op for name in op.output}
    users = Counter(map(_values, model.get_param_to_grad(model.params).values()))
    for param, gradient in gradients.items():
        sparse, blob = isinstance(gradient, GradientSlice), _values(gradient)
        if sparse and model.skip_sparse_optim:
            continue
        placed = blob in writers and writers[blob].HasField("device_option")
        with DeviceScope(writers[blob].device_option) if placed else nullcontext():
            if users[blob] > 1:  # as for the terms of a Sum. Updates overwrite it, so all but one get a copy
                users[blob] -= 1
                blob = model.net.Copy(blob, model.net.NextBlob(f"{param}_grad"))
                gradient = GradientSlice(gradient.indices, blob) if sparse else blob
                model.grad_map[param] = model.param_to_grad[param] = gradient
            yield BlobReference(param), gradient


class AuxOptimizerParams(NamedTuple):
    """The blobs that a checkpoint needs beside the parameters."""

    local: list[BlobReference]
    shared: list[BlobReference]


class Optimizer:
    """An update rule. Keywords that a subclass does not name are the arguments of the rate's policy."""

    sign: ClassVar[int] = -1
    """Most update operators add their step, so they are given a negative rate."""

    def __init__(self, rate: float, policy: str = "fixed", engine: str = "", **schedule: Any) -> None:
        operator = REGISTRY["LearningRate"]
        known = {
            *operator.schema.arguments,
            *(key for key in schedule if key.startswith(operator.traits.extra_arguments)),
        }
        for key, value in schedule.items():
            if key not in known and value not in (None, False):
                raise TypeError(f"{type(self).__name__} has no option {key!r}{suggest(key, known)}")
        if rate < 0:
            raise ValueError(f"the learning rate must not be negative; got {rate}")
        self.base_learning_rate, self.policy, self.engine = rate, policy, engine or None
        self.schedule = {key: value for key, value in schedule.items() if key in known}
        self.name = f"{type(self).__name__}_{_instances[type(self).__name__]}"
        _instances[type(self).__name__] += 1
        self._state = AuxOptimizerParams([], [])

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        return self._state

    def make_unique_blob_name(self, base_str: str) -> str:
        """A name for a blob of this optimizer on the current device, such as `SgdOptimizer_0_lr_cpu`."""
        device = _device()
        return f"{self.name}_{base_str}_{f'gpu{device.device_id}' if device.device_type == caffe2_pb2.CUDA else 'cpu'}"

    def build(self, model: ModelHelper, max_gradient_norm: float | None = None, params: Any = None) -> None:
        """Append the updates of `params`, by default the model's parameters in the current name scope."""
        self.model, self.net = model, model.net
        params = list(dict.fromkeys(model.GetParams() if params is None else params))
        if not model.get_param_to_grad(params):
            raise ValueError(f"model {model.name!r} has no parameter with a gradient, so there is nothing to train")
        self.iteration = self._count_iterations()
        ratio = None if max_gradient_norm is None else _clipping_ratio(model, params, max_gradient_norm)
        rates: dict[str, BlobReference] = {}
        for param, gradient in _gradients(model, params):
            if (name := self.make_unique_blob_name("lr")) not in rates:
                rate = self.sign * float(self.base_learning_rate)
                lr = self.net.LearningRate(self.iteration, name, base_lr=rate, policy=self.policy, **self.schedule)
                if ratio:
                    lr = self.net.Mul([lr, ratio], self.make_unique_blob_name("scaled_lr"), broadcast=1)
                rates[name] = lr
            self.update(param, gradient, rates[name])

    def _count_iterations(self) -> BlobReference:
        """The step counter, which all of a net's optimizers share. It is 1 during the first step."""
        counter, init, cpu = ScopedBlobReference("optimizer_iteration"), self.model.param_init_net, DeviceOption(0)
        if not init.BlobIsDefined(counter):
            init.ConstantFill([], counter, shape=[1], value=0, dtype=DataType.INT64, device_option=cpu)
        if not any(counter in op.output for op in self.net.Proto().op):
            self.net.Iter(counter, counter, device_option=cpu)
        self._state.shared.append(counter)
        return counter

    def zeros_like(self, param: BlobReference, suffix: str) -> Any:
        """A state that is kept for each element of a parameter."""
        self._state.local.append(blob := self.model.param_init_net.ConstantFill(param, param + suffix, value=0.0))
        return blob

    def update(self, param: BlobReference, gradient: Any, lr: BlobReference) -> None:
        raise NotImplementedError


def _one(init_net: Net) -> BlobReference:
    blob = ScopedBlobReference(f"ONE_{_device().device_type}_{_device().device_id}")
    if not init_net.BlobIsDefined(blob):
        init_net.ConstantFill([], blob, shape=[1], value=1.0)
    return blob


def _clipping_ratio(model: ModelHelper, params: list[Any], max_norm: float) -> Any:
    """min(1, `max_norm` / the norm of all the gradients), by which Caffe2 multiplies the learning rate."""
    if not max_norm > 0:
        raise ValueError(f"max_gradient_norm must be positive; got {max_norm}")
    net, init = model.net, model.param_init_net
    with NameScope("norm_clipped_grad_update"):
        squares = [
            net.SumSqrElements(_values(gradient), f"grad_{i}_squared_sum")
            for i, (_, gradient) in enumerate(_gradients(model, params))
        ]
        writer = net.Proto().op[-1]
        with DeviceScope(writer.device_option) if writer.HasField("device_option") else nullcontext():
            norm = net.Sqrt(net.Sum(squares, "grad_squared_full_sum"), "global_norm")
            limit = init.ConstantFill([], init.NextScopedBlob("clip_norm"), shape=[], value=float(max_norm))
            return net.Div([limit, net.Max([norm, limit], "max_norm")], net.NextScopedBlob("norm_ratio"))


class SgdOptimizer(Optimizer):
    """Gradient descent. As in Caffe2, a momentum is Nesterov's unless `nesterov=False`."""

    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, policy, **kwargs)
        self.momentum, self.nesterov = momentum, nesterov

    @property
    def sign(self) -> int:  # type: ignore[override]
        return 1 if self.momentum else -1

    def update(self, param: BlobReference, gradient: Any, lr: BlobReference) -> None:
        sparse = isinstance(gradient, GradientSlice)
        if not self.momentum:
            one = _one(self.model.param_init_net)
            if sparse:
                self.net.ScatterWeightedSum([param, one, *gradient, lr], param)
            else:
                self.net.WeightedSum([param, one, gradient, lr], param)
            return
        values, moment = _values(gradient), self.zeros_like(param, "_momentum")
        add = self.net.SparseMomentumSGDUpdate if sparse else self.net.MomentumSGDUpdate
        inputs = [values, moment, lr, param, *([gradient.indices] if sparse else [])]
        add(inputs, [values, moment, param], momentum=float(self.momentum), nesterov=self.nesterov)


class AdagradOptimizer(Optimizer):
    def __init__(
        self, alpha: float = 0.01, epsilon: float = 1e-4, decay: float = 1, weight_decay: float = 0, **kwargs: Any
    ) -> None:
        super().__init__(alpha, **kwargs)
        self.epsilon, self.decay, self.weight_decay = float(epsilon), float(decay), float(weight_decay)

    def update(self, param: BlobReference, gradient: Any, lr: BlobReference) -> None:
        state, sparse = [param, self.zeros_like(param, "_squared_sum")], isinstance(gradient, GradientSlice)
        is_vector = not sparse and len(self.model.param_shapes.get(param, ())) == 1
        arguments = {"epsilon": self.epsilon, "weight_decay": None if is_vector else self.weight_decay or None}
        if not sparse:
            self.net.Adagrad([*state, gradient, lr], state, decay=self.decay, engine=self.engine, **arguments)
        elif self.decay == 1:
            self.net.SparseAdagrad([*state, *gradient, lr], state, engine=self.engine, **arguments)
        else:
            raise ValueError(f"the gradient of {str(param)!r} is sparse, so Adagrad needs decay=1; got {self.decay}")


class AdamOptimizer(Optimizer):
    def __init__(
        self, alpha: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8, **kwargs: Any
    ) -> None:
        super().__init__(alpha, **kwargs)
        self.arguments = {"beta1": float(beta1), "beta2": float(beta2), "epsilon": float(epsilon)}

    def update(self, param: BlobReference, gradient: Any, lr: BlobReference) -> None:
        state = [param, self.zeros_like(param, "_first_moment"), self.zeros_like(param, "_second_moment")]
        add, given = (
            (self.net.SparseAdam, gradient) if isinstance(gradient, GradientSlice) else (self.net.Adam, [gradient])
        )
        add([*state, *given, lr, self.iteration], state, engine=self.engine, **self.arguments)


class RmsPropOptimizer(Optimizer):
    sign = 1

    def __init__(
        self, alpha: float = 0.01, decay: float = 0.9, momentum: float = 0.0, epsilon: float = 1e-5, **kwargs: Any
    ) -> None:
        super().__init__(alpha, **kwargs)
        self.arguments = {"decay": float(decay), "momentum": float(momentum), "epsilon": float(epsilon)}

    def update(self, param: BlobReference, gradient: Any, lr: BlobReference) -> None:
        if isinstance(gradient, GradientSlice):
            raise ValueError(f"the gradient of {str(param)!r} is sparse, which RmsProp does not support")
        squares, moment = self.zeros_like(param, "_mean_squares"), self.zeros_like(param, "_momentum")
        inputs, step = [gradient, squares, moment, _one(self.model.param_init_net)], param + "_grad_o"
        self.net.RmsProp(inputs, [step, squares, moment], engine=self.engine, **self.arguments)
        self.net.MomentumSGDUpdate([step, moment, lr, param], [step, moment, param])


def _builder(kind: type[Optimizer]) -> Any:
    def build(
        model: ModelHelper,
        base_learning_rate: float,
        max_gradient_norm: float | None = None,
        parameters: Iterable[Any] | None = None,
        **kwargs: Any,
    ) -> Optimizer:
        """Append the updates to `model.net`, and return the optimizer, whose class describes the other keywords."""
        optimizer = kind(base_learning_rate, **kwargs)
        optimizer.build(model, max_gradient_norm, parameters)
        return optimizer

    return build


build_sgd = _builder(SgdOptimizer)
build_adagrad = _builder(AdagradOptimizer)
build_adam = _builder(AdamOptimizer)
build_rms_prop = _builder(RmsPropOptimizer)


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Add `weight_decay` times each weight to its gradient. Call it before building the optimizer."""
    init, rates = model.param_init_net, dict[str, BlobReference]()
    written = {name for op in model.net.Proto().op if op.is_gradient_op is False for name in op.output}
    weights = set(model.weights)
    for weight, gradient in _gradients(model, filter(weights.__contains__, model.GetParams())):
        if weight in written:
            raise RuntimeError(f"{str(weight)!r} is already updated, so decay would have no effect; add it earlier")
        if isinstance(gradient, GradientSlice):
            raise ValueError(f"the gradient of the weight {str(weight)!r} is sparse, so it cannot decay")
        if (name := f"wd_{_device().device_type}_{_device().device_id}") not in rates:
            rates[name] = init.ConstantFill([], init.NextScopedBlob(name), shape=[1], value=float(weight_decay))
        model.net.WeightedSum([gradient, _one(init), weight, rates[name]], gradient)
