"""A PyTorch module as an init net and a predict net, and trained weights as a `state_dict`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import getitem
from typing import Any, cast

import torch
from torch.fx import Node

from minifw.io.building.operator_builder import free_symbols
from minifw.io.building.symbols import Symbol
from minifw.io.building.tables import ConversionError
from minifw.io.mobile_exporter import assemble
from minifw.io.pytorch.facts import BY_DESIGN, Constant, facts_of, is_plain
from minifw.io.pytorch.modules import Call, call_of, import_error, record, state_of, task_of
from minifw.io.pytorch.rules import DTYPES, AtenBuilder, Size, symbol_for
from minifw.io.pytorch.translating import Translator
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import BlobInfo, Dims, InputShapes, as_declared, declare_interface, declare_parameters
from minifw.refusals import listed
from minifw.workspace.current import current
from minifw.workspace.workspace import Workspace

BATCH = "batch"


def _checked(
    g: AtenBuilder, node: Node, name: str, dims: Dims, bounds: Sequence[tuple[Any, Any]], named: dict[str, Size]
) -> Symbol:
    """An input, behind operators that refuse the sizes for which the net would not hold.

    `named` has the free sizes of earlier inputs, which one with the same names must have too.
    """
    limits = zip(("least_sizes", "most_sizes"), zip(*bounds, strict=True), strict=False)
    arguments = {argument: [*as_declared(sizes)] for argument, sizes in limits if any(sizes)}
    given = symbol_for(name, facts_of(node).result)
    x = g.passed_on("Alias", given, g.new_name(f"{name}/checked"), required_shape=[*as_declared(dims)], **arguments)
    g.place = name
    repeats = any(n in named for n in dims)
    sizes = [named.setdefault(n, g.size(x, i)) if isinstance(n, str) else g.size(x, i) for i, n in enumerate(dims)]
    return g.typed(g.op("Reshape", x, g.integers(sizes), allowzero=1), x.dtype, x.shape) if repeats else x


def _nets(module: torch.nn.Module, call: Call, shapes: Mapping[str, Dims]) -> tuple[NetDef, NetDef]:
    graph, names, bounds = record(module, call, shapes)
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    if refused := [x for x in nodes if facts_of(x).refusal not in (None, BY_DESIGN) and x.target is not getitem]:
        raise ConversionError(task_of(module), [(facts_of(x).name, x.name, facts_of(x).refusal) for x in refused])
    results, replaced = cast(tuple[dict[str, Node], dict[str, Node]], graph.output_node().args[0])
    if not results:
        raise import_error(module, "it returns no tensor")
    state = state_of(module)
    g = AtenBuilder([*names.values(), *results])

    named: dict[str, Size] = {}
    checked = {names[x]: _checked(g, x, names[x], shapes[names[x]], bounds[x], named) for x in bounds}

    def outside(node: Node) -> Symbol:
        name = names[node]
        if name in state:
            x = g.stored(name, Constant(state[name]).elements, is_parameter=True)
            if all(user.op != "output" and node in facts_of(user).writes for user in node.users):
                g.unshared.add(x)
            return x
        return checked[name]

    translator = Translator(g, outside)
    for node in nodes:
        if not facts_of(node).base:
            translator.run(node)
    outputs = [g.passed_on("Copy", translator.read(y), name) for name, y in results.items()]
    if any(isinstance(x.target, Constant) and x.target.is_kept for x in translator.written):
        raise import_error(module, "it changes a tensor that is neither a parameter nor a buffer")
    changed = {names[x]: x for x in translator.written if names.get(x) in state} | replaced
    updates = _updates(g, {name: translator.read(x) for name, x in changed.items()})
    inputs = [BlobInfo(name, shapes[name], DTYPES[x.dtype]) for name, x in call.tensors.items()]
    needed = [*outputs, *updates, *checked.values()]
    weights = [x for x in free_symbols(g.steps, needed) if x in g.arrays]
    net = g.net(g.steps, [*(Symbol(x.name) for x in inputs), *weights], needed)
    del net.external_output[len(outputs) :]
    net.name = type(module).__name__
    declare_parameters(net, [x.name for x in weights if x.name in state and state[x.name].requires_grad])
    declare_interface(net, [*(BlobInfo(y.name, y.shape, y.dtype) for y in outputs), *inputs])
    return assemble(net, {x.name: g.arrays[x] for x in weights}, {x.name: x.declared for x in inputs})


def _updates(g: AtenBuilder, values: Mapping[str, Symbol]) -> list[Symbol]:
    """Of the state. One's new value may be another's old one, so all are read before any is written."""
    in_place = [x for name, x in values.items() if x.name == name]
    others = {name: x for name, x in values.items() if x.name != name}
    copies = {name: g.passed_on("Copy", x, g.new_name(f"{name}/next")) for name, x in others.items()}
    return in_place + [g.passed_on("Copy", x, name) for name, x in copies.items()]


def from_torch(
    module: torch.nn.Module, example_inputs: Any, input_shapes: InputShapes | None = None
) -> tuple[NetDef, NetDef]:
    """The init net and the predict net for a module in its present mode. Its weights have their `state_dict` names.

    `example_inputs` is a tensor, or the arguments of `forward` as a tuple or a dict. The inputs have those shapes, but
    that the batch is free as far as the module treats batches alike. `input_shapes` overrides that by the inputs'
    names, with None or a name for a free size.
    """
    module = getattr(module, "_orig_mod", module)
    call = call_of(module, example_inputs)
    if unknown := (input_shapes or {}).keys() - call.tensors.keys():
        raise ValueError(f"the module's inputs are {listed(call.tensors)}; input_shapes has {listed(sorted(unknown))}")
    for name, x in (call.tensors | state_of(module)).items():
        if not is_plain(x) or x.dtype not in DTYPES or x.dtype == torch.bfloat16:
            raise ValueError(
                f"{name!r} must be a dense tensor of float32 or integers on the CPU; got {x.dtype} on {x.device}"
            )
    fixed: dict[str, Dims] = {name: tuple(x.shape) for name, x in call.tensors.items()}
    if not input_shapes:
        batch = next(iter(fixed.values()))[:1]
        batched = {name: (BATCH, *shape[1:]) for name, shape in fixed.items() if shape and shape[:1] == batch}
        with suppress(Exception):  # whatever the module raises, it raises again below unless the batch is the cause
            return _nets(module, call, fixed | batched)
    return _nets(module, call, fixed | {name: tuple(dims) for name, dims in (input_shapes or {}).items()})


def to_state_dict(module: torch.nn.Module, workspace: Workspace | None = None) -> dict[str, Any]:
    """The module's `state_dict`, with the values that a workspace, by default the current one, has for its nets."""
    ws = workspace or current.ws
    module = getattr(module, "_orig_mod", module)
    blobs = {id(x): name for name, x in state_of(module).items() if ws.has_value(name)}
    if not blobs:
        raise ValueError(f"the workspace has none of the module's weights, which are {listed(state_of(module))}")
    state = module.state_dict()
    for key, x in module.state_dict(keep_vars=True).items():
        if id(x) in blobs:
            state[key] = torch.from_numpy(ws.fetch(blobs[id(x)]))
    return state
