"""The `minifw` command. Each subcommand has a module of its own."""

from typing import Any

import click

from minifw.cli.bench import bench
from minifw.cli.convert import convert
from minifw.cli.demo import demo
from minifw.cli.draw import draw
from minifw.cli.inspect import inspect
from minifw.cli.quantize import quantize
from minifw.cli.run import run
from minifw.refusals import printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Report bad input in one line, with no traceback."""
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except click.UsageError as problem:
            raise click.UsageError(printable(problem.format_message())) from None  # without the usage lines
        except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as problem:
            lines = str(problem).partition("\n  created at ")[0].splitlines()  # no line of the user's created it
            raise click.ClickException(printable("; ".join(map(str.strip, lines)))) from None


@click.group(cls=_Commands, commands=[bench, convert, demo, draw, inspect, quantize, run])
@click.version_option(package_name="minifw")
def main() -> None:
    """Run, time, inspect, convert and quantise ONNX and Caffe2 models, or train a small one."""
