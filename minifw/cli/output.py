"""What commands print and write."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from minifw.refusals import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
force_option = click.option("--force", is_flag=True, help="Replace an existing file.")


def say(*lines: str) -> None:
    """Print text that may hold names from a file."""
    for line in lines:
        click.echo(printable(line))


def say_json(data: Any) -> None:
    """JSON has no NaN or infinity, so those become the strings "NaN", "Infinity" and "-Infinity"."""
    click.echo(json.dumps(json.loads(json.dumps(data), parse_constant=str)))


def say_table(rows: Sequence[Sequence[str]], alignments: str) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(f"{x:{side}{width}}" for x, side, width in zip(row, alignments, widths, strict=True)).rstrip())


def refuse_overwriting(force: bool, *paths: Path | None) -> None:
    """Checked before the work starts."""
    for path in paths:
        if path and path.exists() and not force:
            raise FileExistsError(f"{path} exists; add --force to replace it")
