"""Layers that every importer spells in the same way."""

from collections.abc import Sequence
from typing import Any

from minifw.io.building.fusions import spans_rows
from minifw.io.building.operator_builder import OperatorBuilder
from minifw.io.building.symbols import Symbol


def spelt(**families: Sequence[int]) -> dict[str, Any]:
    """`stride=2` for equal values, `strides=[1, 2]` for others, and nothing for a default."""
    defaults = {"stride": 1, "dilation": 1, "pad": 0, "adj": 0}
    arguments: dict[str, Any] = {}
    for family, values in families.items():
        if len({*values}) > 1:
            arguments[f"{family}s"] = list(values)
        elif values and values[0] != defaults.get(family):
            arguments[family] = values[0]
    return arguments


def training_batch_norm(
    g: OperatorBuilder, x: Symbol, scale: Symbol, bias: Symbol, statistics: Sequence[Symbol], **arguments: Any
) -> list[Symbol]:
    """SpatialBN's five outputs. It moves the statistics in place, so those that something else may read are copied."""
    own = [each if each in g.unshared else g.passed_on("Copy", each, g.new_name(each.name)) for each in statistics]
    return g.in_place("SpatialBN", [x, scale, bias, *own], [None, *own, None, None], is_test=0, **arguments)


def layer_norm(
    g: OperatorBuilder, x: Symbol, gamma: Symbol | None, beta: Symbol | None, axis: int, epsilon: float
) -> list[Symbol]:
    """LayerNorm's three outputs, for a gamma and a beta that may be broadcast or left out."""
    if gamma and beta and spans_rows(gamma, axis) and beta.shape == gamma.shape:
        return g.ops("LayerNorm", [x, gamma, beta], 3, axis=axis, epsilon=epsilon, elementwise_affine=1)
    y, *statistics = g.ops("LayerNorm", [x], 3, axis=axis, epsilon=epsilon)
    y = g.op("Mul", y, gamma) if gamma else y
    return [g.op("Add", y, beta) if beta else y, *statistics]
