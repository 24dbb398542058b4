"""`minifw convert`: a model in another form."""

import importlib.util
import shutil
import tempfile
from pathlib import Path

import click
from tqdm import tqdm

from minifw.cli.output import force_option, json_option, refuse_overwriting, say, say_json
from minifw.cli.peer import agree, on_onnxruntime
from minifw.cli.source import MODEL_HELP, Source, model_argument, shape_option
from minifw.io.loading import MODEL_SUFFIXES, NET_SUFFIXES
from minifw.io.mobile_exporter import assemble, fetch_all
from minifw.io.predictor_exporter import PredictorExportMeta, write_predictor
from minifw.proto.declarations import as_declared, declare_inputs
from minifw.proto.files import atomic_write
from minifw.proto.nets import encode_net
from minifw.tensor_types import TensorType


def _write(source: Source, paths: list[Path]) -> None:
    model = source.model
    form = paths[0].suffix.lower()
    if form == ".onnx":
        paths[0].write_bytes(source.exported())
        return
    shapes = {name: as_declared(dims) for name, dims in source.dims.items()}
    inputs = {x: TensorType(shapes[x], source.dtype(x)) if x in shapes else None for x in model.inputs}
    ws, weights = model.load_weights(), [name for name in model.needs if name not in inputs]
    if form == ".minidb":
        declare_inputs(model.predict_net, inputs)
        examples = {name: x.shape for name, x in source.input_types().items()}
        meta = PredictorExportMeta(model.predict_net, weights, model.inputs, model.outputs, examples)
        return write_predictor(ws, paths[0], "minidb", meta)
    for path, net in zip(paths, assemble(model.predict_net, fetch_all(ws, weights), inputs), strict=True):
        path.write_bytes(encode_net(net, path))


def _check(source: Source, paths: list[Path]) -> str:
    """Refuse a result that differs from its source, and say how far it was checked."""
    if len(source.input_types()) < len(source.model.inputs):
        return "not checked: give every input's sizes with --shape"
    to_onnx = paths[0].suffix.lower() == ".onnx"
    if (source.onnx or to_onnx) and not importlib.util.find_spec("onnxruntime"):
        return "not checked: install onnxruntime"
    inputs = source.random_inputs()
    try:
        expected = (on_onnxruntime(source.onnx, source.given) if source.onnx else source.predictor().run)(inputs)
        actual = (on_onnxruntime(paths[0]) if to_onnx else Source(paths).predictor().run)(inputs)
    except NotImplementedError as problem:
        return f"not checked: {problem}"
    for name, y, wanted in zip(source.model.outputs, actual, expected, strict=True):
        if not agree(y, wanted):
            raise RuntimeError(f"output {name!r} of the converted model differs on random input; nothing was written")
    return "checked on random input"


@click.command(epilog=f"{MODEL_HELP}\n\nExample: minifw convert model/ --shape batch,3,224,224 --output model.onnx")
@model_argument
@click.option(
    "--output", "-o", required=True, type=click.Path(path_type=Path), help="An .onnx or .minidb file, or a folder."
)
@shape_option
@click.option("--text", is_flag=True, help="Write a folder's nets in text format.")
@click.option("--no-check", is_flag=True, help="Do not compare the result with the source.")
@force_option
@json_option
def convert(
    paths: list[Path], output: Path, shapes: list[str], text: bool, no_check: bool, force: bool, as_json: bool
) -> None:
    """Convert a model between Caffe2's forms and ONNX."""
    form = output.suffix.lower()
    is_folder = form not in MODEL_SUFFIXES
    if form in NET_SUFFIXES or (text and not is_folder):
        raise ValueError(f"a pair of nets goes into a folder, so --output cannot be {output}")
    names = [f"{role}_net.{'pbtxt' if text else 'pb'}" for role in ("init", "predict")]
    targets = [output / name for name in names] if is_folder else [output]
    refuse_overwriting(force, *targets)
    with tempfile.TemporaryDirectory() as scratch, tqdm(total=3, desc="converting", leave=False, disable=None) as bar:
        (source := Source(paths, shapes)).require_runnable()
        bar.update()
        _write(source, drafts := [Path(scratch, target.name) for target in targets])
        bar.update()
        check = "not checked" if no_check else _check(source, drafts)
        targets[0].parent.mkdir(parents=True, exist_ok=True)
        for draft, target in zip(drafts, targets, strict=True):
            with draft.open("rb") as content, atomic_write(target) as file:
                shutil.copyfileobj(content, file)
    if as_json:
        return say_json({"files": [*map(str, targets)], "check": check})
    say(f"wrote {' and '.join(map(str, targets))}; {check}")
