"""`minifw inspect`: what a model is made of."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from minifw.backends.stage_info import StageInfo
from minifw.cli.inputs import shape_text
from minifw.cli.output import json_option, say, say_json, say_table
from minifw.cli.source import MODEL_HELP, device_option, model_argument, shape_option
from minifw.cli.survey import Survey, survey
from minifw.io.layers import Outline
from minifw.ops.schema import REGISTRY
from minifw.proto.declarations import FREE, BlobInfo, as_dims
from minifw.tensor_types import TensorType
from minifw.workspace.explaining import explain


def _blob(name: str, x: TensorType | None) -> dict[str, Any]:
    shape = x and as_dims(x.shape)
    return {"name": name, "shape": shape, "dtype": x and str(x.dtype)}


def _port(name: str, x: TensorType | None, stated: Mapping[str, BlobInfo]) -> dict[str, Any]:
    """Where its sizes cannot be worked out, an input or an output is shown as the model states it."""
    if (x and FREE not in x.shape) or name not in stated:
        return _blob(name, x)
    _, shape, dtype = stated[name]
    return {"name": name, "shape": shape, "dtype": None if dtype is None else str(dtype)}


def _rows(outline: Outline) -> Iterator[dict[str, Any]]:
    """None stands for what cannot be told without the weights or the inputs' shapes."""
    uncounted = dict(outline.weights)
    for op, _, outputs, work, _ in outline.layers:
        weights = [uncounted.pop(name) for name in dict.fromkeys(op.input) if name in uncounted]
        parameters = None if None in weights else sum(x.size for x in weights if x)
        output = _blob("".join(op.output[:1]), next(iter(outputs), None))
        yield {"type": op.type, **output, "parameters": parameters, "operations": work}


def _ignored_arguments(outline: Outline) -> dict[str, list[str]]:
    ignored: dict[str, set[str]] = {}
    for op in (layer.op for layer in outline.layers if layer.op.type in REGISTRY):
        if unread := {x.name for x in op.arg} - REGISTRY[op.type].schema.arguments.keys():
            ignored.setdefault(op.type, set()).update(unread)
    return {kind: sorted(names) for kind, names in ignored.items()}


def _describe(found: Survey) -> dict[str, Any]:
    outline = found.outline
    rows = list(_rows(outline))
    totals = {key: [row[key] for row in rows] for key in ("parameters", "operations")}
    last = {name: y for layer in outline.layers for name, y in zip(layer.op.output, layer.outputs, strict=True)}
    return {
        "name": outline.name,
        "inputs": [_port(name, found.input_types.get(name), found.stated) for name in outline.inputs],
        "outputs": [_port(name, last.get(name, found.input_types.get(name)), found.stated) for name in outline.outputs],
        "layers": rows,
        **{key: None if None in counts else sum(counts) for key, counts in totals.items()},
        "missing_weights": found.source.model.missing if found.source else [],
        "unsupported_operators": found.unsupported,
        "ignored_arguments": _ignored_arguments(outline) if found.source else {},
        "obstacles": found.obstacles,
    }


def _shape(shape: Sequence[Any] | None) -> str:
    return "?" if shape is None else shape_text(tuple("?" if size is None else size for size in shape))


def _count(number: int | None) -> str:
    return "?" if number is None else f"{number:,}" if number else ""


def _print(report: dict[str, Any], hints: Sequence[str]) -> None:
    for role in ("input", "output"):
        for x in report[f"{role}s"]:
            say(f"{role}: {x['name']}" + (f"  {x['dtype']} {_shape(x['shape'])}" if x["dtype"] else ""))
    rows = [["#", "operator", "output", "shape", "parameters", "operations"]]
    for i, x in enumerate(report["layers"]):
        shape = _shape(x["shape"])
        rows.append([str(i), x["type"], x["name"], shape, _count(x["parameters"]), _count(x["operations"])])
    say("")
    say_table([*rows, ["", "total", "", "", _count(report["parameters"]), _count(report["operations"])]], "><<<>>")
    notes = [*hints]
    notes += [f"ignored arguments of {kind}: {', '.join(x)}" for kind, x in report["ignored_arguments"].items()]
    notes += report["obstacles"]
    say(*["", *notes] if notes else [])


@click.command(epilog=f"{MODEL_HELP} A predict net alone will do.\n\nExample: minifw inspect model.onnx --plan")
@model_argument
@shape_option
@click.option("--plan", is_flag=True, help="Also show the fused stages that would run.")
@device_option
@json_option
def inspect(paths: list[Path], shapes: list[str], plan: bool, device: str, as_json: bool) -> None:
    """Show a model's inputs, outputs and layers, and what stops it from running."""
    found = survey(paths, shapes)
    report = _describe(found)
    stages = None
    if plan and found.source and not found.obstacles:
        ws, net = found.source.predictor(device).bind(found.source.random_inputs())
        report["plan"] = [*map(StageInfo.as_dict, stages := explain(ws, net.name))]
    if as_json:
        return say_json(report)
    _print(report, found.hints)
    if stages:
        say("", *repr(stages).splitlines())
