"""Caffe2's If, While and Do, whose nets share the workspace's blobs by name.

They never run. Each is shorthand for operators whose inputs and outputs say all that they read and write.
"""

from collections.abc import Collection, Iterable, Sequence, Set
from copy import deepcopy

import numpy as np

from minifw.ops.context import Context
from minifw.ops.control.renaming import rename_blobs
from minifw.ops.control.subnets import is_nesting, needed_inputs, refuse_deep_nesting
from minifw.ops.errors import OperatorError
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import REGISTRY, Operator, instantiate
from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef, TensorProto
from minifw.proto.nets import free_blobs, nets_in, touched_blobs, with_nested, written_blobs
from minifw.refusals import Refusal, require
from minifw.tensor_types import FLOAT32, Array

_LOCAL = "/_local/"
"""Marks the blobs that belong to one Do."""


class Declare(Operator, outputs="Y", effect=True):
    """Leaves Y as it is, or makes it an empty tensor if it does not exist. An If that may not write Y starts so."""

    def forward(self, ctx: Context) -> list[Array]:
        assert ctx.blobs is not None
        return [None if ctx.blobs.has_value(self.definition.output[0]) else np.empty(0, FLOAT32)]


def _empty(name: str) -> OperatorDef:
    return OperatorDef(type="ConstantFill", output=[name], arg=[make_argument("shape", [0])])


class _Shorthand(Operator, in_place="*", sized_by_data=True):
    def expand(self, defined: Set[str], needed: Set[str] | None) -> list[OperatorDef]:
        """The operators that it stands for, given the blobs that are sure to exist.

        `needed` may name the only blobs that are looked at afterwards.
        """
        raise NotImplementedError

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        raise Refusal("it has a gradient only within a net; use AddGradientOperators")

    def op(self, kind: str, inputs: Iterable[str], outputs: Iterable[str], **arguments: object) -> OperatorDef:
        given = [make_argument(name, value) for name, value in arguments.items()]
        return self.placed(OperatorDef(type=kind, input=inputs, output=outputs, arg=given))

    def placed(self, op: OperatorDef, *nets: NetDef) -> OperatorDef:
        """A copy, which is on the device of its net or of this operator unless it names its own."""
        op = deepcopy(op)
        owners: list[NetDef | OperatorDef] = [*nets, self.definition]
        for owner in owners:
            if owner.HasField("device_option") and not op.HasField("device_option"):
                op.device_option.CopyFrom(owner.device_option)
        return op

    def ops_of(self, net: NetDef | None, defined: Set[str]) -> list[OperatorDef]:
        return [] if net is None else list(expanded([self.placed(op, net) for op in net.op], defined))

    def body(self, ops: Sequence[OperatorDef]) -> list[OperatorDef]:
        """The operators for a net of their own, which takes what they declare as inputs. A local starts empty."""
        empty = [name for op in ops if op.type == "Declare" for name in op.output if _LOCAL in name]
        return [self.placed(_empty(name)) for name in empty] + [op for op in ops if op.type != "Declare"]

    def declarations(self, inputs: Iterable[str], known: Set[str]) -> list[OperatorDef]:
        return [self.op("Declare", [], [name]) for name in inputs if name not in known]


def _is_shorthand(op: OperatorDef) -> bool:
    return issubclass(REGISTRY.get(op.type, Operator), _Shorthand)


def _has_shorthand(op: OperatorDef) -> bool:
    """It is shorthand, or its nets hold some."""
    return _is_shorthand(op) or (is_nesting(op) and any(map(_is_shorthand, with_nested([op]))))


def _with_expanded_nets(op: OperatorDef) -> OperatorDef:
    """A copy of a Branch or a Loop. A blob that its nets declare and are not given starts empty."""
    op = deepcopy(op)
    for net in nets_in(op):
        ops = list(expanded(net.op, net.external_input, net.external_output))
        declared = written_blobs(each for each in ops if each.type == "Declare")
        del net.op[:]
        net.op.extend(_empty(name) for name in declared if name not in net.external_input)
        net.op.extend(each for each in ops if each.type != "Declare")
    return op


def _needed(ops: Sequence[OperatorDef], results: Iterable[str] | None) -> set[str] | None:
    """The results and what the operators read. None if any blob may be looked at."""
    if results is None:
        return None
    every = list(with_nested(ops))
    if any(REGISTRY.get(op.type, Operator).traits.effect for op in every):
        return None
    return {name for op in every for name in op.input}.union(results)


def expanded(
    ops: Sequence[OperatorDef], defined: Iterable[str] = (), results: Iterable[str] | None = None
) -> Sequence[OperatorDef]:
    """The same sequence if it has no shorthand. `defined` are blobs that exist before it runs.

    `results` may name the only blobs that are looked at after it.
    """
    if not any(map(_has_shorthand, ops)):
        return ops
    known = set(defined)
    result = []
    for i, op in enumerate(ops):
        shorthand = instantiate(op) if _is_shorthand(op) else None
        try:
            if isinstance(shorthand, _Shorthand):
                parts = shorthand.expand(known, _needed(ops[i + 1 :], results))
            else:
                parts = [_with_expanded_nets(op) if _has_shorthand(op) else op]
        except Refusal as refusal:
            raise OperatorError.of(op, refusal) from None
        known |= touched_blobs(parts)
        result += parts
    return result


def expanded_net(net: NetDef, defined: Iterable[str] = (), results: Iterable[str] | None = None) -> NetDef:
    """The net itself if it has no shorthand, and otherwise a copy."""
    if (ops := expanded(given := net.op, defined, results)) is given:
        return net
    copy = deepcopy(net)
    del copy.op[:]
    copy.op.extend(ops)
    return copy


def _guard_inputs(ops: Iterable[OperatorDef], outputs: Collection[str]) -> None:
    """Tell each Python operator of a net with these outputs to which of its inputs a write would be lost."""
    for op in ops:
        lost = [i for i, name in enumerate(op.input) if name not in outputs and _LOCAL not in name]
        if lost and op.type == "Python" and not any(argument.name == "read_only_inputs" for argument in op.arg):
            op.arg.append(make_argument("read_only_inputs", lost))


def _shared(ops: Iterable[OperatorDef]) -> list[str]:
    return [name for name in written_blobs(ops) if _LOCAL not in name]


class If(_Shorthand, inputs="condition X*", outputs="Y*"):
    """Runs `then_net` if the one boolean of the condition is true, and otherwise `else_net`, if there is one."""

    then_net: NetDef
    else_net: NetDef | None = None

    def expand(self, defined: Set[str], needed: Set[str] | None) -> list[OperatorDef]:
        branches = [self.ops_of(net, defined) for net in (self.then_net, self.else_net)]
        written = _shared(op for ops in branches for op in ops)
        outputs = [name for name in written if needed is None or name in needed]
        _guard_inputs((op for ops in branches for op in ops), outputs)
        nets = [NetDef(op=self.body(ops), external_output=outputs) for ops in branches]
        inputs = list(dict.fromkeys(name for net in nets for name in needed_inputs(net)))
        for net in nets:
            net.external_input.extend(inputs)
        then_reads, else_reads = ({*free_blobs(ops)} for ops in branches)
        condition = self.definition.input[0]
        branch = self.op("Branch", [condition, *inputs], outputs, then_net=nets[0], else_net=nets[1])
        known = {*defined, *(then_reads & else_reads), condition}
        return [*self.declarations([name for name in inputs if name in written], known), branch]


class While(_Shorthand, inputs="condition X*", outputs="Y*"):
    """Runs `loop_net` for as long as the one boolean of the condition is true. `cond_net` runs before each test."""

    loop_net: NetDef
    cond_net: NetDef | None = None

    def check(self) -> None:
        refuse_deep_nesting(self.definition, "cond_net")

    def expand(self, defined: Set[str], needed: Set[str] | None) -> list[OperatorDef]:
        condition = self.definition.input[0]
        first_test = self.ops_of(self.cond_net, defined)
        known = {*defined, condition, *written_blobs(first_test)}
        ops = self.ops_of(self.loop_net, known)
        ops += self.ops_of(self.cond_net, {*known, *written_blobs(ops)})
        carried = _shared(ops)
        _guard_inputs(ops, carried)
        body = NetDef(op=self.body(ops), external_output=[condition, *carried])
        inputs = list(dict.fromkeys([*carried, *needed_inputs(body)]))
        body.external_input.extend(["_iteration", "_condition", *inputs])
        endless = self.op("ConstantFill", [], ["_endless"], value=2**63 - 1, dtype=TensorProto.INT64)
        loop = self.op("Loop", [*endless.output, condition, *inputs], carried, body=body, carried=len(carried))
        return [*first_test, *self.declarations(inputs, {*known, *free_blobs(ops)}), endless, loop]


class CreateScope(_Shorthand, outputs="scope"):
    """Names the place for the local blobs of a Do."""

    def expand(self, defined: Set[str], needed: Set[str] | None) -> list[OperatorDef]:
        return []


class Do(_Shorthand, inputs="X+", outputs="Y+"):
    """Runs `net`, whose `inner_blobs` are other names for the operator's. Its other blobs are local.

    `outer_blobs_idx` counts through the inputs and then the outputs, without the last of each, which is a scope. A
    later Do in the same net with the same scope sees the local blobs.
    """

    net: NetDef
    inner_blobs: tuple[str, ...] = ()
    outer_blobs_idx: tuple[int, ...] = ()

    def check(self) -> None:
        *inputs, self.scope = self.definition.input
        outer = [*inputs, *self.definition.output[:-1]]
        fits = len(self.outer_blobs_idx) == len(self.inner_blobs) and {*self.outer_blobs_idx} <= {*range(len(outer))}
        require(fits, f"outer_blobs_idx needs a number below {len(outer)} for each of {self.inner_blobs}")
        self.bindings = {inner: outer[i] for inner, i in zip(self.inner_blobs, self.outer_blobs_idx, strict=True)}

    def expand(self, defined: Set[str], needed: Set[str] | None) -> list[OperatorDef]:
        known = {inner for inner, outer in self.bindings.items() if outer in defined}
        net = NetDef(op=self.ops_of(self.net, known))
        rename_blobs(net, lambda name: self.bindings.get(name, f"{self.scope}{_LOCAL}{name}"))
        return list(net.op)
