"""`minifw run`: a model's outputs for arrays in files."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import click
import numpy as np

from minifw.cli.model_files import MODEL_HELP, Source, device_option, model_argument
from minifw.cli.output import force_option, json_option, refuse_overwriting, say, say_json
from minifw.proto.files import FormatError, atomic_write
from minifw.workspace.model import listed


def _load(option: str) -> dict[str, Any]:
    """The arrays of one `--input`. The empty name stands for the model's only input."""
    name, _, path = ("", "", option) if Path(option).exists() else option.rpartition("=")
    with open(path, "rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise FormatError(f"{path} is not an .npy or .npz file")
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else {key: loaded[key] for key in loaded}
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as problem:
            raise FormatError(f"cannot read {path}: {problem}") from None
    if not all(isinstance(x, np.ndarray) for x in arrays.values()):
        raise FormatError(f"{path} is a zip archive of other things than arrays")
    if name and len(arrays) != 1:
        raise ValueError(f"{path} holds {listed(arrays)}, so it cannot be the one input {name!r}")
    return {name: next(iter(arrays.values()))} if name or list(arrays) == ["arr_0"] else arrays


def _printable(y: Any) -> Any:
    """Strings as text, and a blob that is not a tensor as a scalar."""
    y = np.asarray(y)
    return np.char.decode(y.astype("S"), errors="replace") if y.dtype.kind in "OS" else y


def _save(path: Path, outputs: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        if path.suffix == ".npy":
            return np.save(file, *outputs.values())
        with zipfile.ZipFile(file, "w") as archive:  # as np.savez does, which cannot take every name
            for name, y in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, y)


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
    arrays: dict[str, Any] = {}
    for loaded in map(_load, files):
        if twice := arrays.keys() & loaded.keys():
            raise ValueError(f"two files give {listed(twice) if any(twice) else 'no name'}; use --input NAME=FILE")
        arrays |= loaded
    source = Source(paths, arrays=arrays)
    model, inputs = source.model, {}
    if output and output.suffix not in (".npz", ".npy")[: 2 if len(model.outputs) == 1 else 1]:
        raise ValueError(f"--output must end in .npz, or .npy for a single output; there are {listed(model.outputs)}")
    for name in model.inputs:
        if (x := arrays.get(name, arrays.get(""))) is None:
            raise ValueError(f"input {name!r} is not among those given ({listed(arrays)}); add --input {name}=FILE.npy")
        # NumPy saves float64 unless told otherwise.
        inputs[name] = x.astype(source.dtype(name)) if x.dtype.kind == source.dtype(name).kind == "f" else x
    outputs = dict(zip(model.outputs, map(_printable, source.predictor(device).run(inputs)), strict=True))
    if output:
        _save(output, outputs)
    if as_json:
        return say_json({name: y.tolist() for name, y in outputs.items()})
    for name, y in outputs.items():
        say(f"{name}: {y.dtype} {y.shape}")
        if not output:
            say(*np.array2string(y, precision=5, suppress_small=True, threshold=200, max_line_width=120).splitlines())
