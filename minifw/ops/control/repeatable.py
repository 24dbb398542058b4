"""Rewriting operators and their nets so that a gradient can run them again, on the same inputs and random numbers."""

from collections.abc import Sequence
from copy import deepcopy

from minifw.ops.control.renaming import rename_inputs
from minifw.ops.control.subnets import is_nesting
from minifw.ops.schema import instantiate
from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.devices import own_device
from minifw.proto.nets import leading_to, touched_blobs, with_nested
from minifw.refusals import leniency, require

_KEY = "_key"


def _fresh(name: str, taken: set[str]) -> str:
    """A name like `name`, which is taken from now on."""
    number = len(taken)
    while (fresh := f"{name}@{number}") in taken:
        number += 1
    taken.add(fresh)
    return fresh


def _needs_snapshots(op: OperatorDef) -> bool:
    """An old script may also multiply in place, as Caffe2 allowed at the price of a wrong gradient."""
    is_lossy = leniency.is_on and op.type == "Mul" and not {*op.input}.isdisjoint(op.output)
    return not op.is_gradient_op and (is_lossy or is_nesting(op))


def draws_numbers(op: OperatorDef) -> bool:
    return any(instantiate(each).draws for each in with_nested([op]))


def without_overwriting(net: NetDef) -> NetDef:
    """The same function, in which each value has a name of its own, so that a gradient can read any of them."""
    taken = {*net.external_input, *touched_blobs(net.op)}
    latest = {name: name for name in net.external_input}
    result = NetDef(arg=net.arg, external_input=net.external_input)
    for op in map(deepcopy, net.op):
        before = {name: latest[name] for name in op.input}
        latest.update((name, _fresh(name, taken) if name in latest else name) for name in op.output)
        if "=" in instantiate(op).traits.in_place:  # it must overwrite some inputs, so it gets other names for them
            for name in filter(before.__contains__, op.output):
                result.op.add(type="Alias", input=[before[name]], output=[latest[name]])
                before[name] = latest[name]
        rename_inputs(op, before)
        op.output[:] = [latest[name] for name in op.output]
        result.op.append(op)
    result.external_output.extend(latest[name] for name in net.external_output)
    return result


def ready_for_gradient(ops: Sequence[OperatorDef]) -> Sequence[OperatorDef]:
    """Operators with the same results, in which those with nets can be repeated once all have run.

    Such an operator reads a copy of whatever is overwritten later, and draws its random numbers from a key.
    """
    if not any(map(_needs_snapshots, ops)):
        return ops
    taken = touched_blobs(ops)
    last_writer = {name: i for i, op in enumerate(ops) for name in op.output}
    ready = []
    for i, op in enumerate(map(deepcopy, ops)):
        if _needs_snapshots(op):
            option = own_device(op)
            copies = {name: _fresh(name, taken) for name in dict.fromkeys(op.input) if last_writer.get(name, -1) >= i}
            ready += [
                OperatorDef(type="Snapshot", input=[x], output=[y], device_option=option) for x, y in copies.items()
            ]
            op.input[:] = [copies.get(name, name) for name in op.input]
            if draws_numbers(op) and not any(argument.name == "key_input" for argument in op.arg):
                ready.append(_give_key(op, _fresh(_KEY, taken)))
        ready.append(op)
    return ready


def _give_key(op: OperatorDef, key: str) -> OperatorDef:
    """Add the input `key` to an operator. Returns the operator that draws it."""
    for net in [argument.n for argument in op.arg if argument.HasField("n") and argument.name != "empty"]:
        inputs = [*net.external_input, _fresh(_KEY, {*net.external_input, *touched_blobs(net.op)})]
        ready = NetDef(op=ready_for_gradient(net.op), arg=net.arg, external_input=inputs)
        ready.external_output.extend(net.external_output)
        net.CopyFrom(without_overwriting(ready))  # a stream goes by its blob, which the gradient must not rename
    op.arg.append(make_argument("key_input", len(op.input)))
    op.input.append(key)
    arguments = [make_argument(*pair) for pair in {"shape": [2], "min": 0, "max": 2**31 - 1}.items()]
    return OperatorDef(type="UniformIntFill", output=[key], arg=arguments, device_option=op.device_option)


def repeatable(net: NetDef) -> NetDef:
    """The net without what its outputs do not need, such as a Print. No other side effect may remain."""
    kept = leading_to(net.op, net.external_output)
    for op in kept:
        require(not instantiate(op).traits.effect, f"its gradient would repeat the side effects of {op.type}")
    return NetDef(op=kept, arg=net.arg, external_input=net.external_input, external_output=net.external_output)
