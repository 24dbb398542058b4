"""`minifw draw`: a picture of a model."""

from pathlib import Path

import click

from minifw.cli.output import force_option, refuse_overwriting, say
from minifw.cli.source import MODEL_HELP, model_argument, shape_option
from minifw.cli.survey import survey
from minifw.proto.files import atomic_write

MAX_CAPTION_LINES = 6


@click.command(epilog=f"{MODEL_HELP} A predict net alone will do.\n\nExample: minifw draw model.onnx --output net.png")
@model_argument
@click.option(
    "--output", "-o", type=click.Path(path_type=Path), default="net.svg", show_default=True, help="SVG or PNG."
)
@shape_option
@click.option("--unfold", is_flag=True, help="Draw every one of the repeated blocks.")
@force_option
def draw(paths: list[Path], output: Path, shapes: list[str], unfold: bool, force: bool) -> None:
    """Draw a model's layers and their shapes, with Graphviz."""
    from minifw.io import net_drawer

    if (kind := output.suffix.lower()[1:]) not in ("svg", "png"):
        raise ValueError(f"--output must end in .svg or .png; got {output}")
    refuse_overwriting(force, output)
    found = survey(paths, shapes)
    graph = net_drawer.picture_of(found.outline, not unfold, found.obstacles[:MAX_CAPTION_LINES])
    with atomic_write(output) as file:
        file.write(net_drawer.render(graph, kind))
    say(f"wrote {output}", *found.hints, *found.obstacles)
