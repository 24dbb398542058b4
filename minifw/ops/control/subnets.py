"""Nets within operators. Each is a function from its external inputs, in order, to its external outputs."""

from collections import Counter
from collections.abc import Sequence

from minifw.ops.context import Context
from minifw.ops.schema import REGISTRY, Operator
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.nets import free_blobs, with_nested, written_blobs
from minifw.refusals import Refusal, require
from minifw.tensor_types import BOOL, INT32, Array

MAX_REPEATED_NESTING = 4
"""Of nets that are read twice at each level, so that their cost doubles with it."""


class Nesting(Operator, abstract=True, in_place="*", sized_by_data=True, opaque_inputs="X", any_device="condition X"):
    """An operator that runs its `subnets`. It has side effects if they do."""

    key_input: int | None = None
    """The input from which their random numbers follow, so that a gradient can draw the same ones again."""

    def check(self) -> None:
        is_known = self.key_input is None or 0 <= self.key_input < self.n_inputs
        require(is_known, f"key_input must be below {self.n_inputs}; got {self.key_input}")
        kinds = {op.type for op in with_nested([self.definition])} & REGISTRY.keys()
        self.specialise(effect=any(REGISTRY[kind].traits.effect for kind in kinds))

    def run(
        self, ctx: Context, number: int, given: Sequence[Array], inputs: Sequence[Array], turn: int = 0
    ) -> list[Array]:
        """One of the nets on what it is `given`. `inputs` are the operator's own, and `turn` counts a loop's rounds."""
        if self.key_input is None:
            return ctx.run_net(number, given, None)
        key = inputs[self.key_input]
        require(getattr(key, "dtype", None) == INT32, f"input {self.key_input} is a key, so it must be int32")
        return ctx.run_net(number, given, (key.tolist(), turn))


def is_nesting(op: OperatorDef) -> bool:
    return issubclass(REGISTRY.get(op.type, Operator), Nesting)


def needed_inputs(net: NetDef) -> list[str]:
    """What it reads before writing it, or gives without writing it."""
    written = set(written_blobs(net.op))
    return list(dict.fromkeys([*free_blobs(net.op), *(name for name in net.external_output if name not in written)]))


def check_subnet(name: str, net: NetDef, inputs: int, outputs: int) -> None:
    counts = len(net.external_input), len(net.external_output)
    require(counts == (inputs, outputs), f"{name} needs {inputs} external inputs and {outputs} outputs; got {counts}")
    if repeated := [blob for blob, count in Counter(net.external_input).items() if count > 1]:
        raise Refusal(f"{name} has {repeated[0]!r} more than once among its external inputs")
    if missing := [blob for blob in needed_inputs(net) if blob not in net.external_input]:
        raise Refusal(f"{name} reads {missing[0]!r}, which is not among its external inputs")


def _depth(op: OperatorDef, arguments: Sequence[str]) -> int:
    nets = [argument for argument in op.arg if argument.HasField("n")]
    depths = [(net.name in arguments) + max((_depth(each, arguments) for each in net.n.op), default=0) for net in nets]
    return max(depths, default=0)


def refuse_deep_nesting(op: OperatorDef, *arguments: str) -> None:
    """Of the nets in these arguments."""
    depth = _depth(op, arguments)
    limit = f"the limit is {MAX_REPEATED_NESTING}"
    require(depth <= MAX_REPEATED_NESTING, f"it has a {arguments[0]} within a {arguments[0]}, {depth} deep; {limit}")


def truth(port: str, x: Array) -> bool:
    if x.dtype != BOOL or x.size != 1:  # `require` would write its message in each round of a loop
        raise Refusal(f"{port} must be one boolean; got {x.dtype} {x.shape}")
    return bool(x.item())
