"""A PyTorch module as an init net and a predict net, and trained weights as a `state_dict`."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_flatten_with_path

from minifw.io.building.operator_builder import free_symbols
from minifw.io.building.symbols import Symbol
from minifw.io.building.tables import ConversionError
from minifw.io.mobile_exporter import assemble
from minifw.io.pytorch.facts import Constant, facts_of, is_plain
from minifw.io.pytorch.recording import Recorder
from minifw.io.pytorch.rules import DTYPES, AtenBuilder, symbol_for
from minifw.io.pytorch.translating import Translator, refusal_of
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import BlobInfo, Dims, InputShapes, as_declared, declare_interface, declare_parameters
from minifw.refusals import listed
from minifw.workspace.current import current
from minifw.workspace.workspace import Workspace

Tensor = torch.Tensor
BATCH = "batch"


class _Call(NamedTuple):
    """Of a module's `forward`."""

    arguments: inspect.BoundArguments
    tensors: dict[str, Tensor]
    """Among the arguments, under the names that they get as blobs."""


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Of a tensor, or of lists and dicts of them."""
    for path, leaf in tree_flatten_with_path(value)[0]:
        if isinstance(leaf, Tensor):
            steps = (str(next(iter(vars(step).values()))) for step in path)
            yield "_".join(filter(None, [name, *steps])), leaf


def _call_of(module: torch.nn.Module, example_inputs: Any) -> _Call:
    signature = inspect.signature(module.forward)
    if isinstance(example_inputs, Mapping):
        arguments = signature.bind(**example_inputs)
    else:
        arguments = signature.bind(*([example_inputs] if isinstance(example_inputs, Tensor) else example_inputs))
    tensors = [pair for name, value in arguments.arguments.items() for pair in _named_tensors(name, value)]
    if not tensors or len({id(x) for _, x in tensors}) < len(tensors):
        raise ValueError("example_inputs needs a tensor of its own for each of the module's inputs")
    return _Call(arguments, dict(tensors))


def _state(module: torch.nn.Module) -> dict[str, Tensor]:
    """Tied weights come once, under their first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _fake_sizes(shape_env: ShapeEnv, name: str, x: Tensor, dims: Dims, free: dict[str, Any]) -> Iterator[Any]:
    """An example of size 1 would be taken for one that is broadcast."""
    if len(dims) != x.ndim or any(isinstance(n, int) and n != size for n, size in zip(dims, x.shape, strict=True)):
        raise ValueError(f"input_shapes has {tuple(dims)} for {name!r}, whose example has the shape {tuple(x.shape)}")
    for axis, (n, size) in enumerate(zip(dims, x.shape, strict=True)):
        label = n if isinstance(n, str) else f"{name}.shape[{axis}]"
        if not isinstance(n, int) and label not in free:
            source = ConstantSource(f"size_{len(free)}")
            symbol = shape_env.create_symbol(max(size, 2), source, DimDynamic.DYNAMIC)
            free[label] = shape_env.create_symintnode(symbol, hint=max(size, 2), source=source)
            torch._check(free[label] >= 1)
        yield n if isinstance(n, int) else free[label]


class _Recording(NamedTuple):
    graph: Graph
    names: dict[Node, str]
    """Of the inputs and the state."""


def _record(module: torch.nn.Module, call: _Call, shapes: Mapping[str, Dims]) -> _Recording:
    """It runs a copy of the module that has fake tensors. Only the module's own code may tell free sizes apart."""
    shape_env = ShapeEnv(specialize_zero_one=False, duck_shape=False)
    recorder = Recorder(shape_env, refusal_of, shape_env.suppress_guards)
    recorder.minds_custom_gradients = torch.is_grad_enabled()
    free: dict[str, Any] = {}
    fakes: dict[int, Any] = {id(x): x for layer in module.modules() for x in vars(layer).values() if torch.is_tensor(x)}
    state = _state(module)
    for i, (name, x) in enumerate((call.tensors | state).items()):
        shape = [*_fake_sizes(shape_env, name, x, shapes[name], free)] if name in shapes else x.shape
        fakes[id(x)] = recorder.input(f"x{i}", x, x.is_floating_point(), name in state, shape)
    names = dict(zip(recorder.graph.find_nodes(op="placeholder"), call.tensors | state, strict=True))
    twin, args, kwargs = copy.deepcopy((module, call.arguments.args, call.arguments.kwargs), dict(fakes))
    known = len(shape_env.guards)
    with torch.inference_mode(False), torch.enable_grad(), recorder.recording():
        result = twin(*args, **kwargs)
        for name, new in twin.named_buffers():
            if name in state and new is not fakes[id(state[name])]:
                fakes[id(state[name])].copy_(new)
        graph = recorder.finish(dict(_named_tensors("" if isinstance(result, Mapping) else "output", result)))
    if guards := shape_env.guards[known:]:
        condition = guards[0].expr.xreplace({size.node._expr: sympy.Symbol(label) for label, size in free.items()})
        raise ConversionError(_task(module), [("forward", "its input", f"it holds only for sizes with {condition}")])
    return _Recording(graph, names)


def _task(module: torch.nn.Module) -> str:
    return f"import {type(module).__name__}"


def _nets(module: torch.nn.Module, call: _Call, shapes: Mapping[str, Dims]) -> tuple[NetDef, NetDef]:
    graph, names = _record(module, call, shapes)
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    if problems := [(facts_of(x).name, x.name, facts_of(x).refusal) for x in nodes if facts_of(x).refusal]:
        raise ConversionError(_task(module), problems)
    results: Any = graph.output_node().args[0]
    if not results:
        raise ConversionError(_task(module), [("forward", "its result", "it has no tensor")])
    state = _state(module)
    g = AtenBuilder([*names.values(), *results])

    def outside(node: Node) -> Symbol:
        name = names[node]
        if name in state:
            x = g.stored(name, Constant(state[name]).elements, is_parameter=True)
            g.unshared.update([x] if len(node.users) == 1 else [])
            return x
        x = symbol_for(name, facts_of(node).result)
        return g.passed_on("Alias", x, g.new_name(f"{name}/checked"), required_shape=[*as_declared(shapes[name])])

    translator = Translator(g, outside)
    for node in nodes:
        if not facts_of(node).base:
            translator.run(node)
    outputs = [g.passed_on("Copy", translator.read(y), name) for name, y in results.items()]
    updates = [_update(g, translator.read(x), names[x]) for x in translator.written if names.get(x) in state]
    inputs = [BlobInfo(name, shapes[name], DTYPES[x.dtype]) for name, x in call.tensors.items()]
    weights = [x for x in free_symbols(g.steps, [*outputs, *updates]) if x in g.arrays]
    net = g.net(g.steps, [*(Symbol(x.name) for x in inputs), *weights], [*outputs, *updates])
    del net.external_output[len(outputs) :]
    net.name = type(module).__name__
    declare_parameters(net, [x.name for x in weights if x.name in state and state[x.name].requires_grad])
    declare_interface(net, [*(BlobInfo(y.name, y.shape, y.dtype) for y in outputs), *inputs])
    return assemble(net, {x.name: g.arrays[x] for x in weights}, {x.name: x.declared for x in inputs})


def _update(g: AtenBuilder, value: Symbol, name: str) -> Symbol:
    return value if value.name == name else g.passed_on("Copy", value, name)


def from_torch(
    module: torch.nn.Module, example_inputs: Any, input_shapes: InputShapes | None = None
) -> tuple[NetDef, NetDef]:
    """The init net and the predict net for a module in its present mode. Its weights have their `state_dict` names.

    `example_inputs` is a tensor, or the arguments of `forward` as a tuple or a dict. The inputs have those shapes, but
    that the batch is free if the module treats all batches alike. `input_shapes` overrides that by the inputs' names,
    with None or a name for a free size.
    """
    module = getattr(module, "_orig_mod", module)
    call = _call_of(module, example_inputs)
    if unknown := (input_shapes or {}).keys() - call.tensors.keys():
        raise ValueError(f"the module's inputs are {listed(call.tensors)}; input_shapes has {listed(sorted(unknown))}")
    for name, x in (call.tensors | _state(module)).items():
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
    blobs = {id(x): name for name, x in _state(module).items() if ws.has_value(name)}
    if not blobs:
        raise ValueError(f"the workspace has none of the module's weights, which are {listed(_state(module))}")
    state = module.state_dict()
    for key, x in module.state_dict(keep_vars=True).items():
        if id(x) in blobs:
            state[key] = torch.from_numpy(ws.fetch(blobs[id(x)]))
    return state
