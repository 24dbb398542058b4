"""`minifw convert`: a model in another form."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from minifw.cli.inputs import Dims
from minifw.cli.output import force_option, json_option, refuse_overwriting, say, say_json
from minifw.cli.peer import agree, on_onnxruntime
from minifw.cli.saving import OUTPUT_HELP, drafting, target_files, text_option, write_model
from minifw.cli.source import MODEL_HELP, Source, model_argument, shape_option
from minifw.ops.errors import OperatorError
from minifw.system import time_limit


def _on_peer(path: Path, shapes: Mapping[str, Dims], inputs: Mapping[str, Any]) -> list[Any]:
    from minifw.io.onnx.nodes import every_node
    from minifw.io.onnx.outlining import read_structure

    has_loops = any(node.op_type in ("Loop", "Scan") for node in every_node(read_structure(path)))
    seconds = time_limit.MAX_LOOP_SECONDS if has_loops else None
    return on_onnxruntime(path, shapes, optimises=False, seconds=seconds)(inputs)


def _on_minifw(source: Source, inputs: Mapping[str, Any]) -> list[Any]:
    limit = time_limit.TimeLimit("on random input")
    try:
        return limit.run(source.predictor().run, inputs)
    except OperatorError as error:
        if limit.is_exceeded:
            raise NotImplementedError(str(error).partition("\n")[0]) from None
        raise


def _check(source: Source, paths: list[Path]) -> str:
    """Refuse a result that differs from its source, and say how far it was checked."""
    if len(source.input_types()) < len(source.model.inputs):
        return "not checked: give every input's sizes with --shape"
    to_onnx = paths[0].suffix.lower() == ".onnx"
    needs_peer = source.onnx or to_onnx
    if needs_peer and source.model.quantized_operators():
        return "not checked: runtimes round a quantised model differently"
    if needs_peer and not importlib.util.find_spec("onnxruntime"):
        return "not checked: install onnxruntime"
    inputs = source.random_inputs()
    try:
        expected = _on_peer(source.onnx, source.given, inputs) if source.onnx else _on_minifw(source, inputs)
        actual = _on_peer(paths[0], {}, inputs) if to_onnx else _on_minifw(Source(paths), inputs)
    except NotImplementedError as problem:
        return f"not checked: {problem}"
    for name, y, wanted in zip(source.model.outputs, actual, expected, strict=True):
        if not agree(y, wanted):
            raise RuntimeError(f"output {name!r} of the converted model differs on random input; nothing was written")
    return "checked on random input"


@click.command(epilog=f"{MODEL_HELP}\n\nExample: minifw convert model/ --shape batch,3,224,224 --output model.onnx")
@model_argument
@click.option("--output", "-o", required=True, type=click.Path(path_type=Path), help=OUTPUT_HELP)
@shape_option
@text_option
@click.option("--no-check", is_flag=True, help="Do not compare the result with the source.")
@force_option
@json_option
def convert(
    paths: list[Path], output: Path, shapes: list[str], text: bool, no_check: bool, force: bool, as_json: bool
) -> None:
    """Convert a model between Caffe2's forms and ONNX."""
    targets = target_files(output, text)
    refuse_overwriting(force, *targets)
    with tqdm(total=3, desc="converting", leave=False, disable=None) as bar, drafting(targets) as drafts:
        (source := Source(paths, shapes)).require_runnable()
        bar.update()
        write_model(source, drafts)
        bar.update()
        check = "not checked" if no_check else _check(source, drafts)
    if as_json:
        return say_json({"files": [*map(str, targets)], "check": check})
    say(f"wrote {' and '.join(map(str, targets))}; {check}")
