"""Regenerate docs/operators.md from the operators' schemas, or with --check fail if it is out of date."""

import inspect
import sys
import types
import typing
from itertools import groupby
from pathlib import Path

from minifw.ops.schema import REGISTRY

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
INTRODUCTION = """\
# Operators

Generated from the schemas by `python tools/generate_catalogue.py`.

A port marked `?` is optional. Ports marked `+` repeat together once or more, and those marked `*` any number of times.
An argument is shown with its default, if it has one, and in bold if it is required.
Operators on floats take float16, float32 and float64, and compute float16 in float32.
"""
TYPE_NAMES = {bool: "0/1", int: "int", float: "float", str: "string", bytes: "string", typing.Any: "any"}


def type_name(annotation):
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        return f"{type_name(options[0])}s"
    if origin is typing.Literal:
        return "/".join(map(str, options))
    if origin:
        return " or ".join(type_name(option) for option in options if option is not types.NoneType)
    return TYPE_NAMES.get(annotation, annotation.__name__)


def argument(operator, name, annotation):
    if not hasattr(operator, name):
        return f"**`{name}`** ({type_name(annotation)})"
    default = getattr(operator, name)
    shown = f"{default:g}" if isinstance(default, int | float) else default
    return f"`{name}={shown}` ({type_name(annotation)})" if shown else f"`{name}` ({type_name(annotation)})"


def entry(name, operator, listed):
    """`listed` maps the argument lists so far to the first operator that had each."""
    if not operator.__doc__:
        sys.exit(f"operator {name} has no docstring")
    inputs, outputs = (", ".join(ports.split()) for ports in (operator.traits.inputs, operator.traits.outputs))
    yield f"### {name}"
    yield f"`({inputs}) -> ({outputs})`"
    yield inspect.cleandoc(operator.__doc__).replace(" * ", r" \* ")
    if arguments := ", ".join(argument(operator, *pair) for pair in sorted(operator.schema.arguments.items())):
        first = listed.setdefault(arguments, name)
        long_repeat = first != name and len(arguments) > 120
        yield f"Arguments: as in [{first}](#{first.lower()})." if long_repeat else f"Arguments: {arguments}."


def generate():
    by_module = sorted(REGISTRY.items(), key=lambda item: item[1].__module__)
    contents, sections, listed = ["| Family | Operators |", "|---|---|"], [], {}
    for module, members in groupby(by_module, lambda item: item[1].__module__):
        title = module.removeprefix("minifw.ops.").replace(".", "/").replace("_", " ")
        operators = dict(members)
        links = ", ".join(f"[{name}](#{name.lower()})" for name in operators if "Grad" not in name)
        contents.append(f"| {title} | {links} |")
        sections.append(f"## Family: {title}")
        sections += [block for name, operator in operators.items() for block in entry(name, operator, listed)]
    return "\n".join([INTRODUCTION, *contents, "", "\n\n".join(sections), ""])


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(generate(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != generate():
        sys.exit(f"{PAGE} is out of date: run python tools/generate_catalogue.py")
