"""Checking the gradients of an operator or a net, under Caffe2's names."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from minifw import workspace
from minifw.core import GradientRegistry
from minifw.proto.caffe2_pb2 import DeviceOption, OperatorDef
from minifw.proto.nets import free_blobs
from minifw.tensor_types import Array
from minifw.testing.case import Case, Placements, assert_close, named_inputs, require_shape_rule
from minifw.testing.differences import Backward, Verdict, check_gradient, densified
from minifw.workspace.workspace import as_net


def getGradientForOp(op: OperatorDef) -> tuple[list[OperatorDef], list[Any]]:
    return GradientRegistry.GetGradientForOp(op, [f"{name}_grad" for name in op.output])


class GradientChecker:
    """Compares an operator's gradient with finite differences. `threshold` is both absolute and relative.

    Each check has a workspace of its own, whatever `workspace_name` is.
    """

    def __init__(
        self,
        stepsize: float,
        threshold: float,
        device_option: DeviceOption | None = None,
        workspace_name: str = "gradient_check",
        input_device_options: Placements = None,
    ) -> None:
        self.stepsize, self.threshold = stepsize, threshold
        self.device_option, self.input_device_options = device_option, input_device_options

    def verdict(
        self,
        op: OperatorDef,
        inputs: Sequence[Any],
        input_to_check: int,
        outputs_with_grads: Iterable[int],
        grad_ops: Sequence[OperatorDef] | None = None,
        input_device_options: Placements = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> Verdict:
        if ensure_outputs_are_inferred:
            for each in (op, *(getGradientForOp(op)[0] if grad_ops is None else grad_ops)):
                require_shape_rule(each)
        return check_gradient(
            [op],
            named_inputs(op, inputs),
            op.input[input_to_check],
            [op.output[i] for i in outputs_with_grads],
            self.stepsize,
            self.threshold,
            self.device_option,
            input_device_options or self.input_device_options,
            grad_ops,
        )

    def CheckSimple(self, *args: Any, **kwargs: Any) -> tuple[bool, Array, Array]:
        """With the arguments of `verdict`: whether the gradient is right, it, and its estimate. A fault is logged."""
        verdict = self.verdict(*args, **kwargs)
        if verdict.problem:
            logging.getLogger(__name__).error("%s", verdict.problem)
        return not verdict.problem, verdict.gradient, verdict.estimate


def _ops_and_inputs(net: Any, given: Mapping[Any, Any] | None) -> tuple[list[OperatorDef], dict[str, Any]]:
    """A net's operators with their devices, and its inputs: those given, and the rest from the current workspace."""
    net = as_net(net)
    for op in net.op:
        if not op.HasField("device_option"):
            op.device_option.CopyFrom(net.device_option)
    inputs = {str(name): value for name, value in (given or {}).items()}
    others = [name for name in free_blobs(net.op) if name not in inputs]
    return list(net.op), inputs | {name: workspace.FetchBlob(name) for name in others}


class NetGradientChecker:
    """Checks whole nets, and raises `AssertionError` on a fault. It changes neither them nor the current workspace."""

    @staticmethod
    def Check(
        net: Any,
        outputs_with_grad: Iterable[Any],
        input_values: Mapping[Any, Any],
        input_to_check: Any,
        step_size: float = 0.0001,
        threshold: float = 0.05,
        print_net: bool = True,
    ) -> None:
        """Compare the gradient of one input with finite differences. With `print_net` a failure shows the net."""
        ops, inputs = _ops_and_inputs(net, input_values)
        ys = list(map(str, outputs_with_grad))
        if problem := check_gradient(ops, inputs, str(input_to_check), ys, step_size, threshold).problem:
            raise AssertionError(f"{problem}\n{as_net(net)}" if print_net else problem)

    @staticmethod
    def CompareNets(
        nets: Sequence[Any],
        outputs: Sequence[Sequence[Any]],
        outputs_with_grad_ids: Sequence[int],
        inputs_with_grads: Iterable[Any],
        input_values: Mapping[Any, Any] | None = None,
        threshold: float = 1e-7,
        print_net_images: bool = False,
    ) -> None:
        """Check that nets agree in their `outputs`, and in the gradients of the sum of some of those. None is drawn."""
        xs, results = list(map(str, inputs_with_grads)), []
        for net, names in zip(nets, outputs, strict=True):
            case = Case(*_ops_and_inputs(net, input_values), map(str, names))
            ys = case.run()
            backward = Backward(case, {case.outputs[i]: np.ones_like(ys[i]) for i in outputs_with_grad_ids}, xs)
            gradients = zip(xs, backward.gradients(backward.run()), strict=True)
            results.append(
                {f"output {i}": y for i, y in enumerate(ys)}
                | {f"the gradient of {x!r}": densified(dx, np.shape(case.inputs[x])) for x, dx in gradients}
            )
        for i, result in enumerate(results[1:], 1):
            for (what, actual), wanted in zip(result.items(), results[0].values(), strict=True):
                assert_close(actual, wanted, f"{what} of net {i}, against net 0,", threshold, threshold)
