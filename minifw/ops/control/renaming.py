"""Renaming the blobs of a net."""

from collections.abc import Callable, Mapping

from minifw.ops.errors import remember_origin
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.nets import nets_in

SHARING = ("If", "While", "RecurrentNetwork", "RecurrentNetworkGradient")
"""The operators whose nets name the blobs around them. The nets of others take them by position."""
_NAMING_ARGUMENTS = {
    "alias_dst",
    "alias_src",
    "backward_link_internal",
    "link_external",
    "link_internal",
    "param_grads",
    "recompute_blobs_on_backward",
    "recurrent_states",
    "timestep",
}
"""Where RecurrentNetwork names the blobs of its nets."""


def rename_blobs(net: NetDef, new_name: Callable[[str], str]) -> None:
    """Rename blobs in a net and in the nets within it that share them."""
    for names in (net.external_input, net.external_output):
        names[:] = list(map(new_name, names))
    for op in net.op:
        for names in (op.input, op.output, op.control_input):
            names[:] = list(map(new_name, names))
        if op.type in SHARING:
            _rename_within(op, new_name)
        remember_origin(op)


def rename_inputs(op: OperatorDef, new_names: Mapping[str, str]) -> None:
    """Let an operator read other blobs. Its nets and its links follow, if they name them."""
    op.input[:] = [new_names[name] for name in op.input]
    if op.type in SHARING:
        _rename_within(op, lambda name: new_names.get(name, name))


def _rename_within(op: OperatorDef, new_name: Callable[[str], str]) -> None:
    def renamed(name: bytes) -> bytes:
        return new_name(name.decode(errors="replace")).encode()

    for net in nets_in(op):
        rename_blobs(net, new_name)
    for argument in op.arg:
        if argument.name == "backward_link_external":  # each stands for the gradient of the blob that it is named after
            argument.strings[:] = [renamed(name.removesuffix(b"_grad")) + b"_grad" for name in argument.strings]
        elif argument.name in _NAMING_ARGUMENTS:
            argument.strings[:] = list(map(renamed, argument.strings))
            if argument.HasField("s"):
                argument.s = renamed(argument.s)
