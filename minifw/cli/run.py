"""`minifw run`: a model's outputs for arrays in files."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from minifw.cli.array_files import write_arrays
from minifw.cli.model_files import MODEL_HELP, Source, device_option, model_argument
from minifw.cli.output import force_option, json_option, refuse_overwriting, say, say_json
from minifw.workspace.model import listed


def _printable(y: Any) -> Any:
    """Strings as text, and a blob that is not a tensor as a scalar."""
    y = np.asarray(y)
    return np.char.decode(y.astype("S"), errors="replace") if y.dtype.kind in "OS" else y


@click.command(epilog=f"{MODEL_HELP}\n\nExample: minifw run model.onnx --input images.npy --output scores.npy")
@model_argument
@click.option(
    "--input", "-i", "files", multiple=True, metavar="[NAME=]FILE", help="An .npy file, or an .npz file of inputs."
)
@click.option("--output", "-o", type=click.Path(path_type=Path), help="An .npz file, or .npy for a single output.")
@device_option
@force_option
@json_option
def run(paths: list[Path], files: list[str], output: Path | None, device: str, force: bool, as_json: bool) -> None:
    """Run a model on arrays from files, and print or save its outputs."""
    refuse_overwriting(force, output)
    source = Source(paths, files=files)
    model = source.model
    suffixes = (".npz", ".npy") if len(model.outputs) == 1 else (".npz",)
    if output and output.suffix.lower() not in suffixes:
        raise ValueError(f"--output must end in .npz, or .npy for a single output; there are {listed(model.outputs)}")
    outputs = dict(zip(model.outputs, map(_printable, source.predictor(device).run(source.arrays)), strict=True))
    if output:
        write_arrays(output, outputs)
    if as_json:
        return say_json({name: y.tolist() for name, y in outputs.items()})
    for name, y in outputs.items():
        say(f"{name}: {y.dtype} {y.shape}")
        if not output:
            say(*np.array2string(y, precision=5, suppress_small=True, threshold=200, max_line_width=120).splitlines())
