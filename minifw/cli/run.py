"""`minifw run`: a model's outputs for images or arrays in files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from minifw.cli.array_files import find_inputs, write_arrays
from minifw.cli.classes import Guess, as_scores, best_guesses, read_labels
from minifw.cli.images import ImageSettings, image_options
from minifw.cli.output import force_option, json_option, refuse_overwriting, say, say_json, say_table
from minifw.cli.source import MODEL_HELP, Source, device_option, model_argument, precision_option, shape_option
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.proto.precision import Precision
from minifw.refusals import listed

TOP = 5


def _printable(y: Any) -> Any:
    """Strings as text, an Int8 blob as its real values, and a blob that is not a tensor as a scalar."""
    y = np.asarray(y.real_values() if isinstance(y, Int8Tensor) else y)
    return np.char.decode(y.astype("S"), errors="replace") if y.dtype.kind in "OS" else y


def _classified(outputs: Mapping[str, Any], count: int, labels_file: Path | None) -> dict[str, list[list[Guess]]]:
    """For each output that holds scores, each example's best guesses."""
    labels = read_labels(labels_file) if labels_file else None
    scores = {name: rows for name, y in outputs.items() if (rows := as_scores(y)) is not None}
    classes = [rows.shape[1] for rows in scores.values()]
    if labels and classes and len(labels) not in classes:
        blank = f" (line {labels.index('') + 1} is blank)" if "" in labels else ""
        raise ValueError(f"{labels_file} has {len(labels)} lines{blank}, but the model has {classes[0]} classes")
    return {
        name: [best_guesses(row, count, labels) for row in rows]
        for name, rows in scores.items()
        if not labels or rows.shape[1] == len(labels)
    }


def _print_guesses(examples: Sequence[Sequence[Guess]]) -> None:
    rows = [["example", "class", "score", "probability", ""]]
    for i, guesses in enumerate(examples):
        rows += [[str(i), str(x.number), f"{x.score:.4g}", f"{x.probability:.1%}", x.label or ""] for x in guesses]
    first = 0 if len(examples) > 1 else 1
    say_table([row[first:] for row in rows], ">>>><"[first:])


@click.command(epilog=f"{MODEL_HELP}\n\nExample: minifw run model.onnx --input cat.jpg --imagenet --labels classes.txt")
@model_argument
@click.option(
    "--input", "-i", "files", multiple=True, metavar="[NAME=]FILE", help="PNG, JPEG, .npy, or an .npz file of inputs."
)
@click.option("--output", "-o", type=click.Path(path_type=Path), help="An .npz file, or .npy for a single output.")
@shape_option
@image_options
@click.option("--top", type=click.IntRange(min=1), help=f"Print the best classes.  [default for an image: {TOP}]")
@click.option("--labels", type=click.Path(path_type=Path), help="A text file with a line for each class.")
@device_option
@precision_option
@force_option
@json_option
def run(
    paths: list[Path],
    files: list[str],
    output: Path | None,
    shapes: list[str],
    top: int | None,
    labels: Path | None,
    device: str,
    precision: Precision | None,
    force: bool,
    as_json: bool,
    **image_settings: Any,
) -> None:
    """Run an ONNX or Caffe2 model on images or arrays, and print or save its outputs."""
    refuse_overwriting(force, output)
    images = ImageSettings(**image_settings)
    source = Source(paths, shapes)
    model = source.model
    suffixes = (".npz", ".npy") if len(model.outputs) == 1 else (".npz",)
    if output and output.suffix.lower() not in suffixes:
        raise ValueError(f"--output must end in .npz, or .npy for a single output; there are {listed(model.outputs)}")
    places = find_inputs(files, model.inputs)
    has_image = any(place.is_image for place in places.values())
    images.refuse_if_unused(has_image)
    inputs = source.read_inputs(places, images)
    outputs = dict(zip(model.outputs, map(_printable, source.predictor(device, precision).run(inputs)), strict=True))
    is_asked = bool(top or labels)
    is_classifier = has_image and all(rows is None or len(rows) == 1 for rows in map(as_scores, outputs.values()))
    guesses = _classified(outputs, top or TOP, labels) if is_asked or (is_classifier and not as_json) else {}
    if is_asked and not guesses:
        found = ", ".join(f"{name} is {y.dtype} {y.shape}" for name, y in outputs.items())
        raise ValueError(f"--top and --labels need an output of floats in the shape (batch, classes), but {found}")
    if output:
        write_arrays(output, outputs)
    if as_json:
        best = {name: [[x._asdict() for x in row] for row in examples] for name, examples in guesses.items()}
        return say_json({name: best[name] if name in best else y.tolist() for name, y in outputs.items()})
    for name, y in outputs.items():
        say(f"{name}: {y.dtype} {y.shape}")
        if name in guesses:
            _print_guesses(guesses[name])
        elif not output:
            say(*np.array2string(y, precision=5, suppress_small=True, threshold=200, max_line_width=120).splitlines())
