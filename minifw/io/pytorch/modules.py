"""From a module and an example of its inputs to a recorded graph, in which some sizes are free."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.overrides import TorchFunctionMode, redispatch_function

from minifw.io.building.tables import ConversionError
from minifw.io.pytorch.recording import CustomGradient, Recorder, Unrecordable
from minifw.io.pytorch.translating import refusal_of
from minifw.proto.declarations import Dims

Tensor = torch.Tensor


class Call(NamedTuple):
    """Of a module's `forward`."""

    arguments: inspect.BoundArguments
    tensors: dict[str, Tensor]
    """Among the arguments, under the names that they get as blobs."""


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Of a tensor, or of lists and dicts of them."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(f"{name}_{key}" if name else str(key), item)


def call_of(module: torch.nn.Module, example_inputs: Any) -> Call:
    signature = inspect.signature(module.forward)
    if isinstance(example_inputs, Mapping):
        arguments = signature.bind(**example_inputs)
    elif isinstance(example_inputs, Tensor | tuple | list):
        arguments = signature.bind(*([example_inputs] if isinstance(example_inputs, Tensor) else example_inputs))
    else:
        raise TypeError(f"example_inputs must be a tensor, a tuple or a dict; got {type(example_inputs).__name__}")
    tensors = [pair for name, value in arguments.arguments.items() for pair in _named_tensors(name, value)]
    if not tensors or len({id(x) for _, x in tensors}) < len(tensors):
        raise ValueError("example_inputs needs a tensor of its own for each of the module's inputs")
    return Call(arguments, dict(tensors))


def state_of(module: torch.nn.Module) -> dict[str, Tensor]:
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


class Recording(NamedTuple):
    graph: Graph
    names: dict[Node, str]
    """Of the inputs and the state."""


def record(module: torch.nn.Module, call: Call, shapes: Mapping[str, Dims]) -> Recording:
    """It runs a copy of the module that has fake tensors. Only the module's own code may tell free sizes apart."""
    shape_env = ShapeEnv(specialize_zero_one=False, duck_shape=False, allow_scalar_outputs=False)
    recorder = Recorder(shape_env, refusal_of, shape_env.suppress_guards)
    recorder.minds_custom_gradients = torch.is_grad_enabled()
    free: dict[str, Any] = {}
    fakes: dict[int, Any] = {id(x): x for layer in module.modules() for x in vars(layer).values() if torch.is_tensor(x)}
    state = state_of(module)
    for i, (name, x) in enumerate((call.tensors | state).items()):
        shape = [*_fake_sizes(shape_env, name, x, shapes[name], free)] if name in shapes else [*x.shape]
        fakes[id(x)] = recorder.input(f"x{i}", x, x.is_floating_point(), name in state, shape)
    names = dict(zip(recorder.graph.find_nodes(op="placeholder"), call.tensors | state, strict=True))
    twin, args, kwargs = copy.deepcopy((module, call.arguments.args, call.arguments.kwargs), dict(fakes))
    known = len(shape_env.guards)
    with torch.inference_mode(False), torch.enable_grad(), _in_plain_layers(), _refusing(module), recorder.recording():
        with _AnyLayout(shape_env):
            result = twin(*args, **kwargs)
        for name, new in twin.named_buffers():
            if name in state and new is not fakes[id(state[name])]:
                fakes[id(state[name])].copy_(new)
        graph = recorder.finish(dict(_named_tensors("" if isinstance(result, Mapping) else "output", result)))
    if guards := shape_env.guards[known:]:
        condition = guards[0].expr.xreplace({size.node._expr: sympy.Symbol(label) for label, size in free.items()})
        raise import_error(module, f"it holds only for sizes with {condition}")
    return Recording(graph, names)


class _AnyLayout(TorchFunctionMode):
    """Whether `contiguous` has to copy may depend on a size being 1, which is no difference to a net."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        self._shape_env = shape_env

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", "") == "torch.nn.functional":  # these call `contiguous` too
            with self:
                return redispatch_function(func, types, args, kwargs or {})
        with self._shape_env.suppress_guards() if func is Tensor.contiguous else nullcontext():
            return func(*args, **kwargs or {})


@contextmanager
def _in_plain_layers() -> Iterator[None]:
    """Without gradients, PyTorch's transformer layers would call fused operators, which leave the dropout out."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def _refusing(module: torch.nn.Module) -> Iterator[None]:
    try:
        yield
    except CustomGradient as problem:
        raise import_error(module, f"{problem}. For nets that only predict, import it under torch.no_grad()") from None
    except Unrecordable as problem:
        raise import_error(module, str(problem)) from None
    except (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException) as problem:
        raise import_error(module, "what it does depends on the elements of a tensor") from problem


def import_error(module: torch.nn.Module, reason: str) -> ConversionError:
    return ConversionError(task_of(module), [(type(module).__name__, "forward", reason)])


def task_of(module: torch.nn.Module) -> str:
    return f"import {type(module).__name__}"
