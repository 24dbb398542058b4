"""The tables of conversion rules.

An import rule takes a `NetBuilder`, a node's inputs, and its attributes as keywords. It supports the attributes that it
names and no others, and where one is annotated with a `Literal`, only those values. An export rule takes a
`GraphBuilder`, the operator and its inputs. Both return the output, or a list of outputs. An export rule gives every
output, and may give it in a wider element type.

An import rule never sees the sizes of the model's inputs, and what it builds has no known type until it returns. If it
refuses a node, or there is none, ONNX's own function body for the operator is imported in its place.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, Literal, get_args, get_origin

from minifw.io.building.tables import R, Rule, registering

IMPORTS: dict[str, Rule] = {}
EXPORTS: dict[str, Rule] = {}


imports, exports = registering(IMPORTS), registering(EXPORTS)


def with_attributes_of(reader: Rule) -> Callable[[R], R]:
    """For an import rule that passes all its attributes on to that function, and so supports the same."""

    def decorate(rule: R) -> R:
        vars(rule)["__signature__"] = inspect.signature(reader)
        return rule

    return decorate


@cache
def _attributes(rule: Rule) -> dict[str, Any]:
    parameters = inspect.signature(rule).parameters.values()
    return {
        parameter.name: parameter.annotation for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY
    }


def unsupported_attributes(rule: Rule, given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if name not in (known := _attributes(rule)):
            yield f"the attribute {name!r} is not supported"
        elif get_origin(known[name]) is Literal and value not in get_args(known[name]):
            yield f"{name}={value!r:.80} is not supported"
