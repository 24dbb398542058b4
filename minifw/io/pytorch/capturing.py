"""From the graph of Python calls that TorchDynamo captured to a recorded graph."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from minifw.io.pytorch.checkpoints import Checkpointed
from minifw.io.pytorch.facts import BY_DESIGN, SYMBOLIC, facts_of, is_plain, root_of
from minifw.io.pytorch.recording import Recorder, Unrecordable
from minifw.io.pytorch.translating import refusal_of

_SWITCHES = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode"}
_HARMLESS = {"_log_api_usage_once", "setitem"}
_ASSERTIONS = {"_check", "_assert", "_assert_scalar", "_assert_async", "sym_constrain_range_for_size"}
_ON_AUTOGRAD = {"requires_grad_", "retain_grad", "register_hook", "backward", "grad", "_make_dual", "_unpack_dual"}
_RESULTS = (torch.Tensor, torch.Size, int, float, *SYMBOLIC)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)


def _enter_inference_mode(is_on: bool) -> bool:
    before = torch.is_grad_enabled()
    torch.set_grad_enabled(before and not is_on)
    return before


_IN_THEIR_PLACE: dict[str, Callable[..., Any]] = {
    "_get_data_attr": torch.detach,
    "_enter_inference_mode": _enter_inference_mode,
    "_exit_inference_mode": torch.set_grad_enabled,
}
"""For calls that do not reach the dispatcher, or that change how it works."""


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _dtypes(value: Any) -> list[torch.dtype]:
    return [x.dtype for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def _require_recordable(graph: Graph, examples: Sequence[Any]) -> None:
    """A call that gives neither a tensor nor a size is there for its effect, which a recording would lose."""
    for x in examples:
        if not isinstance(x, (int, float, *SYMBOLIC)) and not (type(x) in _PLAIN_TYPES and is_plain(x)):
            raise Unrecordable(f"an input is not a plain tensor on the CPU, but a {type(x).__name__}{_where(x)}")
    for node in (node for node in graph.nodes if node.op.startswith("call")):
        has_result = any(isinstance(x, _RESULTS) for x in tree_leaves(_example(node)))
        is_known = has_result or _name(node) in _SWITCHES | _HARMLESS | _ASSERTIONS
        if not is_known or _name(node) in _ON_AUTOGRAD or node.op == "call_module":
            raise Unrecordable(f"it calls {_name(node)}")


def _where(x: Any) -> str:
    return f" on {x.device}" if isinstance(x, torch.Tensor) else ""


def _callable(node: Node) -> Callable[..., Any]:
    if node.op == "call_method":
        return lambda x, *args, **kwargs: getattr(x, _name(node))(*args, **kwargs)
    return _IN_THEIR_PLACE.get(_name(node), node.target)  # type: ignore[arg-type]


def _present_autocast() -> Callable[[], torch.autocast]:
    """Makes contexts with the autocast that is in force now."""
    return partial(torch.autocast, "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))


def _as_it_stands(node: Node, env: dict[Node, Any]) -> tuple[Callable[..., Any], list[Any]]:
    """The call as a function of its tensors and numbers, under the autocast that is in force now."""
    call = _callable(node)
    varying = [x for x in node.all_input_nodes if not isinstance(env[x], GraphModule)]
    bodies = {x: env[x] for x in node.all_input_nodes if x not in varying}
    autocast = _present_autocast()

    def in_pytorch(*values: Any) -> Any:
        given = bodies | dict(zip(varying, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        with autocast():
            return call(*args, **kwargs)

    return in_pytorch, [env[x] for x in varying]


def _called(recorder: Recorder, node: Node, env: dict[Node, Any]) -> Any:
    """Its result. A call that cannot be recorded, or gives other types than Dynamo saw, stays as it is."""
    name = _name(node)
    if isinstance(node.target, Checkpointed):
        with _disable_current_modes():
            node.target.compile()
        reason = BY_DESIGN
    elif isinstance(node.target, torch._ops.HigherOrderOperator):
        reason = "it has a gradient or a control flow of its own"
    elif name in ("item", *_ASSERTIONS) or node.meta.get("unbacked_bindings"):
        reason = "it reads elements"
    else:
        before = recorder.last
        args, kwargs = map_arg((node.args, node.kwargs), env.__getitem__)
        try:
            result = _callable(node)(*args, **kwargs)
            if _dtypes(result) == _dtypes(_example(node)):
                return result
            reason = "autocast changes its parts"
        except Unrecordable:
            raise
        except Exception as problem:
            reason = str(problem).partition("\n")[0]
        recorder.take_back(before)
    return recorder.opaque(*_as_it_stands(node, env), _example(node), name, reason)


def _judge(with_autocast: bool, node: Node) -> str | None:
    """Python computes the sizes. PyTorch draws the random numbers, so that a seed gives those of eager mode."""
    if isinstance(facts_of(node).result, SYMBOLIC):
        return "it is a number"
    if any(facts_of(x).base and root_of(x).op == "placeholder" for x in facts_of(node).writes):
        return BY_DESIGN  # a net would copy the whole input to change a part of it
    if any(y.is_empty for y in facts_of(node).tensors):
        return "its result is empty"
    return refusal_of(node, with_autocast, may_draw=False)


class Captured(NamedTuple):
    graph: Graph
    held: list[torch.Tensor]
    """Its last inputs: the tensors that Dynamo keeps in the module, as some of its settings do with the weights."""
    leaves_grad: bool
    """Whether gradients are enabled at its end."""


def captured(module: GraphModule, examples: Sequence[Any]) -> Captured:
    attributes = {node: operator.attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")}
    held = {node: x for node, x in attributes.items() if isinstance(x, torch.Tensor)}
    _require_recordable(module.graph, [*examples, *held.values()])
    context = torch._guards.TracingContext.try_get()
    shape_env = context.fake_mode.shape_env if context and context.fake_mode else ShapeEnv()
    with_autocast = torch.is_autocast_enabled("cpu") or any(_name(x) == "_enter_autocast" for x in module.graph.nodes)
    recorder = Recorder(shape_env, partial(_judge, with_autocast))  # type: ignore[arg-type]
    recorder.minds_custom_gradients = torch.is_grad_enabled()
    env: dict[Node, Any] = dict(attributes)
    for node, given in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
        example = given if _example(node) is None else _example(node)
        is_static = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
        env[node] = recorder.input(node.name, example, getattr(given, "requires_grad", False), is_static)
    distinct = {id(x): (node, x) for node, x in held.items()}
    fakes = {key: recorder.input(node.name, x, x.requires_grad, is_state=True) for key, (node, x) in distinct.items()}
    env.update((node, fakes[id(x)]) for node, x in held.items())
    autocast = _present_autocast()
    with torch.set_grad_enabled(torch.is_grad_enabled()), autocast(), recorder.recording():
        for node in module.graph.nodes:
            if node.op.startswith("call"):
                env[node] = _called(recorder, node, env)
        graph = recorder.finish(map_arg(module.graph.output_node().args[0], env.__getitem__))
        return Captured(graph, [x for _, x in distinct.values()], torch.is_grad_enabled())
