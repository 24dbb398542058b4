"""What running a net would do, found without running it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from minifw.ops.errors import printable
from minifw.ops.schema import REGISTRY
from minifw.ops.types import TensorType
from minifw.planner.backend import StepInfo
from minifw.planner.graph import Call, Tensor, infer_node
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.devices import CPU
from minifw.workspace.running import RunningSegment, describe_effect, missing_input
from minifw.workspace.workspace import Workspace, as_message

UNDECIDED = "?"
"""The algorithm of an operator whose input shapes are known only once the operators before it have run."""


def _shortened(names: Sequence[str], width: int = 44) -> str:
    text = printable(", ".join(names))
    return text if len(text) <= width else f"{text[: width // 2 - 3]} ... {text[-(width // 2 - 2) :]}"


def _scaled(count: float, unit: str) -> str:
    power = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**power:.{1 if power else 0}f} {' kMGT'[power].strip()}{unit}" if count else ""


class Explanation(list[StepInfo]):
    """The steps of a plan, which print as a table."""

    def __repr__(self) -> str:
        timed = any(step.seconds is not None for step in self)
        total = StepInfo(
            ("total",),
            (),
            "",
            memory=sum(step.memory for step in self),
            work=sum(step.work for step in self),
            seconds=sum(step.seconds or 0 for step in self) if timed else None,
        )
        rows = [["#", "operators", "outputs", "algorithm", "layout", "written", "work", "ms", "rate", "detail"]]
        for i, step in enumerate([*self, total]):
            rows.append(
                [
                    "" if step is total else str(i),
                    _shortened(step.operators),
                    _shortened(step.outputs),
                    step.algorithm,
                    step.layout,
                    _scaled(step.memory, "B"),
                    _scaled(step.work, "op"),
                    "" if step.seconds is None else f"{1000 * step.seconds:.3f}",
                    _scaled(step.work / step.seconds, "op/s") if step.seconds else "",
                    step.detail,
                ]
            )
        columns = [
            [f"{cell:{align}{max(map(len, column))}}" for cell in column]
            for column, align in zip(zip(*rows, strict=True), "><<<<>>>><", strict=True)
            if any(column[1:])
        ]
        return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def explain(ws: Workspace, net: Any, created: bool | None = None) -> Explanation:
    """The steps that the next run would take on the blobs as they are now. It runs and changes nothing.

    `net` is a created net's name, a net or an operator. `created` chooses between a run by `RunNet` and a one-off
    run; by default it is whether a net of that name has been created.
    """
    if isinstance(net, str):
        running = ws.created_net(net)
    else:
        message = as_message(net)
        if created is None and isinstance(message, NetDef) and message.name in ws.nets:
            running = ws.nets[message.name]
        else:
            running = ws.prepare(message) if created else ws.one_off(message)
    steps, written = Explanation(), dict[str, Tensor | None]()
    for part in running.parts:
        if not isinstance(part, RunningSegment):
            steps.append(describe_effect(part.call))
            written.update(dict.fromkeys(part.call.outputs))
            continue
        segment, inputs = part.segment, []
        for name in segment.inputs:
            x, described = written.get(name), name in segment.shape_inputs
            if x is None or (described and x.type.value is None):
                # Only a run tells, so the value from the last run stands in, if there was one.
                x = blob.tensor(described) if (blob := ws.find(name)) else None
                if x is None and name not in written:
                    raise missing_input(segment.calls, name, ws)
            if x is not None and not (described and x.type.value is None and name in written):
                inputs.append(replace(x))
        if len(inputs) < len(segment.inputs):
            steps += [StepInfo((call.definition.type,), tuple(call.outputs[:1]), UNDECIDED) for call in segment.calls]
            written.update(dict.fromkeys(segment.outputs))
        else:
            plan = segment.make_plan(inputs, part.pins.names)
            steps += plan.explain()
            written.update((y.name, y) for y in plan.outputs)
    return steps


def infer_types(ops: Iterable[OperatorDef], inputs: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """The last type of each blob, without those that only a run, or an input that is not given, would settle."""
    types = dict(inputs)
    for op in ops:
        results: Sequence[Tensor] = ()
        if op.type in REGISTRY and not REGISTRY[op.type].traits.effect and all(name in types for name in op.input):
            call = Call(op, anywhere=True)
            if all(types[name].value is not None for name in call.shape_inputs):
                results = infer_node(call, {name: Tensor(name, types[name], CPU) for name in op.input}).outputs
        for name in op.output:
            types.pop(name, None)
        types.update((y.name, y.type) for y in results)
    return types
