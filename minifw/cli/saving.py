"""Writing a model in the form that the output's name asks for."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from minifw.cli.source import Source
from minifw.io.loading import MODEL_SUFFIXES, NET_SUFFIXES
from minifw.io.mobile_exporter import assemble, fetch_all
from minifw.io.predictor_exporter import PredictorExportMeta, write_predictor
from minifw.proto.declarations import as_declared, declare_inputs
from minifw.proto.files import atomic_write
from minifw.proto.nets import encode_net
from minifw.tensor_types import TensorType

text_option = click.option("--text", is_flag=True, help="Write a folder's nets in text format.")
OUTPUT_HELP = "An .onnx or .minidb file, or a folder."


def target_files(output: Path, text: bool) -> list[Path]:
    form = output.suffix.lower()
    is_folder = form not in MODEL_SUFFIXES
    if form in NET_SUFFIXES or (text and not is_folder):
        raise ValueError(f"a pair of nets goes into a folder, so --output cannot be {output}")
    names = [f"{role}_net.{'pbtxt' if text else 'pb'}" for role in ("init", "predict")]
    return [output / name for name in names] if is_folder else [output]


@contextmanager
def drafting(targets: list[Path]) -> Iterator[list[Path]]:
    """Paths to write to, whose files become the targets unless the block fails."""
    with tempfile.TemporaryDirectory() as scratch:
        drafts = [Path(scratch, target.name) for target in targets]
        yield drafts
        targets[0].parent.mkdir(parents=True, exist_ok=True)
        for draft, target in zip(drafts, targets, strict=True):
            with draft.open("rb") as content, atomic_write(target) as file:
                shutil.copyfileobj(content, file)


def write_model(source: Source, paths: list[Path]) -> None:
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
