"""From a module and an example of its inputs to a recorded graph, in which some sizes are free."""

import copy
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.overrides import TorchFunctionMode, redispatch_function

from minifw.io.building.tables import ConversionError
from minifw.io.pytorch.facts import facts_of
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


def _apart(name: str, taken: Collection[str], role: str) -> str:
    return _apart(f"{name}_{role}", taken, role) if name in taken else name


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
    state = state_of(module)
    return Call(arguments, {_apart(name, state, "input"): x for name, x in tensors})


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


def _around(shape_env: ShapeEnv, func: Any, args: Sequence[Any]) -> AbstractContextManager[Any]:
    """Most operators tell sizes apart only to choose kernels and strides, which is no difference to a net.

    Those that cut tensors up, or round a window's count up, do so to find their results.
    """
    name = func._opname
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
    cuts_free_axis = name in ("slice", "narrow") and not isinstance(args[0].shape[given.get("dim", 0)], int)
    counts_results = any("List" in repr(each.type.kind()) for each in func._schema.returns)
    decides = cuts_free_axis or counts_results or name == "squeeze" or given.get("ceil_mode")
    return nullcontext() if decides else shape_env.suppress_guards()


class Recording(NamedTuple):
    graph: Graph
    """It returns two dicts: the outputs, and the tensors that the module put in the place of buffers."""
    names: dict[Node, str]
    """Of the inputs and the state."""
    bounds: dict[Node, list[tuple[int | None, int | None]]]
    """For each axis of an input, the least and the most for which the graph holds, beyond being 1 or more."""


def record(module: torch.nn.Module, call: Call, shapes: Mapping[str, Dims]) -> Recording:
    """It runs a copy of the module that has fake tensors. Whatever tells free sizes apart leaves a guard."""
    shape_env = ShapeEnv(specialize_zero_one=False, duck_shape=False, allow_scalar_outputs=False)
    recorder = Recorder(shape_env, refusal_of, partial(_around, shape_env))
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
        with _AboveTheDispatcher(shape_env):
            result = twin(*args, **kwargs)
        buffers = {name: x for name, x in twin.named_buffers(remove_duplicate=False) if name in state}
        replaced = {name: x for name, x in buffers.items() if x is not fakes[id(state[name])]}
        results = _named_tensors("" if isinstance(result, Mapping) else "output", result)
        graph = recorder.finish(({_apart(name, names.values(), "output"): y for name, y in results}, replaced))
    for size in free.values():  # PyTorch's ranges do not narrow for this guard, which is the most common one
        if any(guard.expr == sympy.Ne(size.node._expr, 1) for guard in shape_env.guards[known:]):
            torch._check(size >= 2)
    if guards := [guard for guard in shape_env.guards[known:] if not _is_bound(shape_env, guard.expr)]:
        condition = guards[0].expr.xreplace({size.node._expr: sympy.Symbol(label) for label, size in free.items()})
        raise import_error(module, f"it holds only for sizes with {condition}")
    bounds = {}
    for node, (name, x) in zip(names, call.tensors.items(), strict=False):
        bounds[node] = [_bounds(shape_env, size) for size in facts_of(node).result.shape]
        if any(least and size < least for size, (least, _) in zip(x.shape, bounds[node], strict=True)):
            raise import_error(module, f"it treats the sizes {tuple(x.shape)} of {name!r} apart from larger ones")
    return Recording(graph, names, bounds)


def _is_bound(shape_env: ShapeEnv, condition: sympy.Basic) -> bool:
    """Whether the ranges of the free sizes, which the guards have narrowed, say as much."""
    return bool(shape_env.bound_sympy(condition).lower == sympy.true)


def _bounds(shape_env: ShapeEnv, size: Any) -> tuple[int | None, int | None]:
    if isinstance(size, int):
        return None, None
    sizes = shape_env.var_to_range[size.node._expr]
    return int(sizes.lower) if sizes.lower > 1 else None, int(sizes.upper) if sizes.upper.is_Integer else None


class _AboveTheDispatcher(TorchFunctionMode):
    """For calls that the recorder does not see.

    Whether `contiguous` has to copy may depend on a size being 1, which is no difference to a net.
    """

    def __init__(self, shape_env: ShapeEnv) -> None:
        self._shape_env = shape_env

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Unrecordable("it assigns to a tensor's `data`")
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
