"""The layers for which int8 is no gain."""

from collections.abc import Iterator, Sequence

import numpy as np

from minifw import tuning
from minifw.io.quantizing.calibrating import Calibration
from minifw.io.quantizing.dataflow import Dataflow
from minifw.io.quantizing.layers import Layer, is_product
from minifw.io.quantizing.placing import groups


def why_float(layer: Layer, calibration: Calibration) -> str | None:
    """Whatever the other layers are."""
    if not (np.isfinite(layer.w).all() and np.isfinite(layer.b).all()):
        return "its weights are not all finite"
    if calibration.histograms[layer.x].is_all_zero:
        return "its input was always 0 or empty, so its range is not known"
    if calibration.multiply_adds(layer) < tuning.LEAST_INT8_MULTIPLY_ADDS:
        return "it is too small to gain"
    if layer.groups == 1 and layer.depth < tuning.LEAST_INT8_DEPTH:
        return "it reads too few channels to gain"
    return None


def _links(flow: Dataflow, layers: Sequence[Layer]) -> Iterator[tuple[str, str]]:
    """Pairs of layers, of which the first reaches the second through no other product, and no sum with floats."""
    names = {layer.y: layer.name for layer in layers}
    sources: dict[str, set[str]] = {}

    def is_reached(name: str) -> bool:
        return name in flow.weights or bool(sources.get(name))

    for op in flow.ops:
        reaching = set[str]().union(*(sources.get(name, ()) for name in op.input))
        if name := names.get(op.output[0]):
            yield from ((source, name) for source in reaching)
            reaching = {name}
        elif is_product(op) or (op.type in ("Add", "Sum") and not all(map(is_reached, op.input))):
            reaching = set()
        sources |= dict.fromkeys(op.output, reaching)


def _in_heavy_groups(flow: Dataflow, layers: Sequence[Layer], calibration: Calibration) -> set[str]:
    """A depthwise layer adds nothing to its group, since it gains only by moving fewer bytes."""
    intensities = {layer.name: 0 if layer.depth == 1 else calibration.intensity(layer) for layer in layers}
    found = groups(intensities, _links(flow, layers))
    heavy = (group for group in found if sum(intensities[name] for name in group) >= tuning.LEAST_INT8_INTENSITY)
    return {name for group in heavy for name in group}


def gaining(flow: Dataflow, layers: Sequence[Layer], calibration: Calibration) -> list[Layer]:
    """Adjacent layers pass bytes to each other, so they gain if together they repay the conversions at their ends.

    An FC does not count for a convolution, since what lies between those two, as in ConvNeXt, is mostly in float.
    """
    convolutions = _in_heavy_groups(flow, [layer for layer in layers if layer.is_conv], calibration)
    left = [layer for layer in layers if not layer.is_conv or layer.name in convolutions]
    names = _in_heavy_groups(flow, left, calibration)
    return [layer for layer in left if layer.name in names]
