"""Nets within operators. Each is a function from its external inputs, in order, to its external outputs."""

from collections import Counter
from collections.abc import Iterable, Sequence

from minifw.ops.gradient_maker import GradientMaker, GradientSlice
from minifw.ops.schema import instantiate
from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.nets import free_blobs
from minifw.refusals import Refusal, require
from minifw.tensor_types import BOOL, Array


def _written(net: NetDef) -> set[str]:
    return {blob for op in net.op for blob in op.output}


def check_subnet(name: str, net: NetDef, inputs: int, outputs: int) -> None:
    counts = len(net.external_input), len(net.external_output)
    require(counts == (inputs, outputs), f"{name} needs {inputs} external inputs and {outputs} outputs; got {counts}")
    if repeated := [blob for blob, count in Counter(net.external_input).items() if count > 1]:
        raise Refusal(f"{name} has {repeated[0]!r} more than once among its external inputs")
    written = _written(net)
    needed = [*free_blobs(net.op), *(blob for blob in net.external_output if blob not in written)]
    if missing := [blob for blob in needed if blob not in net.external_input]:
        raise Refusal(f"{name} reads {missing[0]!r}, which is not among its external inputs")


def truth(port: str, x: Array) -> bool:
    require(x.dtype == BOOL and x.size == 1, f"{port} must be one boolean; got {x.dtype} {x.shape}")
    return bool(x.item())


def _draws(net: NetDef) -> bool:
    return any(op.draws or any(map(_draws, op.subnets)) for op in map(instantiate, net.op))


def _keeping_its_inputs(net: NetDef) -> NetDef:
    """An input that the net overwrites comes in under another name, which its gradient and its shape go by."""
    written = _written(net)
    kept = NetDef(arg=net.arg, external_output=net.external_output)
    for i, name in enumerate(net.external_input):
        kept.external_input.append(f"_input_{i}" if name in written else name)
        if name in written:
            kept.op.add(type="Alias", input=kept.external_input[-1:], output=[name])
    kept.op.extend(net.op)
    return kept


class Differentiated:
    """A net, and its backward pass from the gradients of the `seeded` outputs."""

    def __init__(self, g: GradientMaker, net: NetDef, seeded: Sequence[int]) -> None:
        require(not _draws(net), "its gradient runs its net again, which would draw other random numbers")
        self._net = net = _keeping_its_inputs(net)
        ends = [OperatorDef(type="Alias", input=[net.external_output[i]], output=[f"_output_{i}"]) for i in seeded]
        seeds = {end.output[0]: f"{end.output[0]}_seed" for end in ends}
        self._seeds = list(seeds.values())
        backward, gradients = g.backward([*net.op, *ends], seeds)
        self._ops = [*net.op, *backward]
        by_name = {str(name): gradient for name, gradient in gradients.items()}
        self._gradients = {i: by_name[name] for i, name in enumerate(net.external_input) if name in by_name}
        self.reached = set(self._gradients)
        """The positions of the inputs that get a gradient."""

    def net(self, wanted: Iterable[int]) -> NetDef:
        """From the net's inputs and then the seeds, to a dense gradient for each wanted input."""
        net = NetDef(op=self._ops, arg=self._net.arg, external_input=[*self._net.external_input, *self._seeds])
        for i in wanted:
            x = net.external_input[i]
            net.external_output.append(dx := f"_input_{i}_gradient")
            if (gradient := self._gradients.get(i)) is None:
                net.op.add(type="ConstantFill", input=[x], output=[dx], arg=[make_argument("value", 0.0)])
            elif isinstance(gradient, GradientSlice):
                net.op.add(type="SparseToDense", input=[*map(str, gradient), x], output=[dx])
            else:
                net.op.add(type="Alias", input=[str(gradient)], output=[dx])
        return net
