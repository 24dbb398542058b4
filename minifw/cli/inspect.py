"""`minifw inspect`: what a model is made of."""

from pathlib import Path
from typing import Any

import click

from minifw.backends.stage_info import StageInfo
from minifw.cli.model_files import MODEL_HELP, Source, device_option, model_argument, shape_option
from minifw.cli.output import json_option, say, say_json, say_table
from minifw.io.layers import layers
from minifw.ops.schema import REGISTRY
from minifw.tensor_types import TensorType
from minifw.workspace.explaining import explain


def _blob(name: str, x: TensorType | None) -> dict[str, Any]:
    return {"name": name, "shape": x and x.shape, "dtype": x and str(x.dtype)}


def _describe(source: Source) -> dict[str, Any]:
    """None stands for what cannot be told without the weights or the inputs' shapes."""
    model, types = source.model, source.known_types()
    uncounted, rows, last = {*model.needs} - {*model.inputs}, [], dict[str, TensorType | None](types)
    ignored: dict[str, set[str]] = {}
    for layer in layers(model.predict_net.op, types):
        op = layer.op
        weights = {name: x for name, x in zip(op.input, layer.inputs, strict=True) if name in uncounted}
        uncounted -= weights.keys()
        parameters = None if None in weights.values() else sum(x.size for x in weights.values() if x)
        output = _blob("".join(op.output[:1]), next(iter(layer.outputs), None))
        rows.append({"type": op.type, **output, "parameters": parameters, "operations": layer.work})
        last.update(zip(op.output, layer.outputs, strict=True))
        if op.type in REGISTRY and (unread := {x.name for x in op.arg} - REGISTRY[op.type].schema.arguments.keys()):
            ignored.setdefault(op.type, set()).update(unread)
    totals = {key: [row[key] for row in rows] for key in ("parameters", "operations")}
    return {
        "name": model.predict_net.name,
        "inputs": [_blob(name, types.get(name)) for name in model.inputs],
        "outputs": [_blob(name, last.get(name)) for name in model.outputs],
        "layers": rows,
        **{key: None if None in counts else sum(counts) for key, counts in totals.items()},
        "missing_weights": model.missing,
        "unsupported_operators": sorted({op.type for op in (*model.init_net.op, *model.predict_net.op)} - {*REGISTRY}),
        "ignored_arguments": {kind: sorted(names) for kind, names in ignored.items()},
    }


def _count(number: int | None) -> str:
    return "?" if number is None else f"{number:,}" if number else ""


def _print(report: dict[str, Any]) -> None:
    for role in ("input", "output"):
        for x in report[f"{role}s"]:
            say(f"{role}: {x['name']}" + (f"  {x['dtype']} {x['shape']}" if x["dtype"] else ""))
    rows = [["#", "operator", "output", "shape", "parameters", "operations"]]
    for i, x in enumerate(report["layers"]):
        shape = "?" if x["shape"] is None else str(x["shape"])
        rows.append([str(i), x["type"], x["name"], shape, _count(x["parameters"]), _count(x["operations"])])
    say("")
    say_table([*rows, ["", "total", "", "", _count(report["parameters"]), _count(report["operations"])]], "><<<>>")
    notes = []
    if missing := report["missing_weights"]:
        notes.append(f"weights without values: {len(missing)}; give the init net too, to see the layers' shapes")
    notes += [f"unknown shape: add --shape {x['name']}=1,3,224,224" for x in report["inputs"] if not x["dtype"]]
    if unsupported := report["unsupported_operators"]:
        notes.append(f"unsupported operators: {', '.join(unsupported)}")
    notes += [f"ignored arguments of {kind}: {', '.join(x)}" for kind, x in report["ignored_arguments"].items()]
    say(*["", *notes] if notes else [])


@click.command(epilog=f"{MODEL_HELP} A predict net alone will do.\n\nExample: minifw inspect model.onnx --plan")
@model_argument
@shape_option
@click.option("--plan", is_flag=True, help="Also show the fused stages that would run.")
@device_option
@json_option
def inspect(paths: list[Path], shapes: list[str], plan: bool, device: str, as_json: bool) -> None:
    """Show a model's inputs, outputs and layers."""
    source = Source(paths, shapes)
    report, stages = _describe(source), None
    if plan:
        ws, net = source.predictor(device).bind(source.random_inputs())
        report["plan"] = [*map(StageInfo.as_dict, stages := explain(ws, net.name))]
    if as_json:
        return say_json(report)
    _print(report)
    if stages:
        say("", *repr(stages).splitlines())
