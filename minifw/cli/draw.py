"""`minifw draw`: a picture of a model."""

from pathlib import Path

import click

from minifw.cli.model_files import MODEL_HELP, Source, model_argument, shape_option
from minifw.cli.output import force_option, refuse_overwriting, say
from minifw.proto.files import atomic_write


@click.command(epilog=f"{MODEL_HELP} A predict net alone will do.\n\nExample: minifw draw model.onnx --output net.png")
@model_argument
@click.option(
    "--output", "-o", type=click.Path(path_type=Path), default="net.svg", show_default=True, help="SVG or PNG."
)
@shape_option
@force_option
def draw(paths: list[Path], output: Path, shapes: list[str], force: bool) -> None:
    """Draw a model's layers and their shapes, with Graphviz."""
    from minifw.io import net_drawer

    if (kind := output.suffix.lower()[1:]) not in ("svg", "png"):
        raise ValueError(f"--output must end in .svg or .png; got {output}")
    refuse_overwriting(force, output)
    source = Source(paths, shapes)
    graph = net_drawer.picture(source.model.predict_net, source.known_types(), source.model.inputs)
    with atomic_write(output) as file:
        file.write(net_drawer.render(graph, kind))
    say(f"wrote {output}")
