"""`minifw quantize`: an int8 model from a float one, and what that cost."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from minifw.cli.array_files import Place, find_batches
from minifw.cli.images import ImageSettings, image_options
from minifw.cli.output import force_option, json_option, refuse_overwriting, say, say_json, say_table
from minifw.cli.saving import OUTPUT_HELP, drafting, target_files, text_option, write_model
from minifw.cli.source import MODEL_HELP, Source, model_argument, shape_option
from minifw.io.loading import MODEL_SUFFIXES
from minifw.io.quantizing.examples import Batch
from minifw.io.quantizing.movement import Movement
from minifw.io.quantizing.procedure import quantize_model
from minifw.io.quantizing.report import Report
from minifw.refusals import listed
from minifw.workspace.model import Model

SHOWN_LAYERS = 8
_FILE_OPTIONS = ("--calibration", "-c", "--validation")


class _TakesManyFiles(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A shell expands `--calibration *.png` to many words, of which click would give all but one to MODEL."""
        words: list[str] = []
        for word in args:
            if not word.startswith("-") and len(words) > 1 and words[-2] in _FILE_OPTIONS:
                words.append(words[-2])
            words.append(word)
        return super().parse_args(ctx, words)


@dataclass
class _Files:
    """Each is read when its turn comes."""

    role: str
    batches: Sequence[Mapping[str, Place]]
    source: Source
    images: ImageSettings

    def __iter__(self) -> Iterator[Batch]:
        for places in tqdm(self.batches, desc=self.role, unit=" files", leave=False, disable=None):
            paths = list(dict.fromkeys(place.path for place in places.values()))
            label = " and ".join(paths)
            try:
                inputs = self.source.read_inputs(places, self.images)
            except ValueError as problem:
                is_named = any(path in str(problem) for path in paths)
                raise ValueError(str(problem) if is_named else f"{label}: {problem}") from None
            yield Batch(label, inputs)


def _default_output(paths: Sequence[Path]) -> Path:
    """In the current folder."""
    path = paths[0].absolute()
    if path.suffix.lower() in MODEL_SUFFIXES:
        return Path(f"{path.stem}_int8{path.suffix}")
    return Path(f"{(path if path.is_dir() else path.parent).resolve().name}_int8")


def _movement_row(y: Movement) -> list[str]:
    agreement = "" if y.top1_agreement is None else f"{y.top1_agreement:.1%}"
    note = f"another shape for {y.reshaped} example(s)" if y.reshaped else ""
    return [y.name, f"{y.error:.3g}", f"{y.largest_difference:.3g}", agreement, note]


def _print(report: Report) -> None:
    reasons = Counter(layer.why_float for layer in report.layers)
    in_int8 = reasons.pop(None)
    say(f"{in_int8} of {len(report.layers)} layers are int8, calibrated on {report.calibrated_on} example(s)")
    for reason in reasons:
        say(f"in float ({reason}): {listed((x.name for x in report.layers if x.why_float == reason), most=3)}")
    say("", f"movement on {report.measured_on} example(s), {report.measured_data}:")
    header = ["output", "relative error", "largest difference", "same top class", ""]
    say_table([header, *map(_movement_row, report.outputs)], "<>>><")
    say("", f"the costliest layers, each alone in int8, on {report.costs_measured_on} of those examples:")
    costly = [layer for layer in report.layers[:SHOWN_LAYERS] if layer.cost is not None]
    rows = [[layer.name, f"{layer.cost:.3g}", "left in float" if layer.why_float else ""] for layer in costly]
    say_table([["layer", "relative error", ""], *rows], "<><")


@click.command(
    cls=_TakesManyFiles,
    epilog=f"{MODEL_HELP}\n\nExample: minifw quantize model.onnx --calibration photos/*.jpg --imagenet",
)
@model_argument
@click.option(
    "--calibration",
    "-c",
    required=True,
    multiple=True,
    metavar="[NAME=]FILE...",
    help="Typical inputs: PNG, JPEG, .npy or .npz files, or folders of them.",
)
@click.option(
    "--validation",
    multiple=True,
    metavar="[NAME=]FILE...",
    help="Inputs on which to measure the error.  [default: some that are held out from calibration]",
)
@click.option("--output", "-o", type=click.Path(path_type=Path), help=f"{OUTPUT_HELP}  [default: MODEL_int8]")
@click.option("--keep-float", multiple=True, metavar="LAYER", help="Leave this layer in float.")
@click.option("--max-error", type=float, help="Leave the costliest layers in float until the relative error is this.")
@shape_option
@image_options
@text_option
@force_option
@json_option
def quantize(
    paths: list[Path],
    calibration: list[str],
    validation: list[str],
    output: Path | None,
    keep_float: list[str],
    max_error: float | None,
    shapes: list[str],
    text: bool,
    force: bool,
    as_json: bool,
    **image_settings: Any,
) -> None:
    """Make an int8 model from a float one, and report how far its outputs moved."""
    targets = target_files(output or _default_output(paths), text)
    refuse_overwriting(force, *targets)
    images = ImageSettings(**image_settings)
    source = Source(paths, shapes)
    source.require_runnable()
    data = _Files("calibrating", find_batches(calibration, source.model.inputs), source, images)
    others = _Files("measuring", find_batches(validation, source.model.inputs), source, images)
    places = (place for batch in (*data.batches, *others.batches) for place in batch.values())
    images.refuse_if_unused(any(place.is_image for place in places))
    init_net, predict_net, report = quantize_model(
        source.model, data, others if validation else None, keep_float, max_error
    )
    source.replace_model(Model(init_net, predict_net))
    with drafting(targets) as drafts:
        write_model(source, drafts)
    if as_json:
        tables = {"outputs": [y._asdict() for y in report.outputs], "layers": [x._asdict() for x in report.layers]}
        return say_json({"files": [*map(str, targets)], **report._asdict(), **tables})
    _print(report)
    say("", f"wrote {' and '.join(map(str, targets))}")
