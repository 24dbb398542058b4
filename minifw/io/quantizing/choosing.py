"""The layers for which int8 is no gain."""

from collections.abc import Sequence

import numpy as np

from minifw import tuning
from minifw.io.quantizing.calibrating import Calibration
from minifw.io.quantizing.dataflow import Dataflow
from minifw.io.quantizing.layers import Layer


def _own_reason(layer: Layer, calibration: Calibration) -> str | None:
    if not (np.isfinite(layer.w).all() and np.isfinite(layer.b).all()):
        return "its weights are not all finite"
    if calibration.histograms[layer.x].is_all_zero:
        return "its input was always 0 or empty, so its range is not known"
    if calibration.multiply_adds(layer) < tuning.LEAST_INT8_MULTIPLY_ADDS:
        return "it is too small to gain"
    if layer.groups == 1 and layer.w[0].size < tuning.LEAST_INT8_TERMS:
        return "its sums are too short to gain"
    return None


def _layers_before(flow: Dataflow, layers: Sequence[Layer]) -> dict[str, set[str]]:
    """For each layer, those whose results reach it through no other."""
    names = {layer.y: layer.name for layer in layers}
    sources: dict[str, set[str]] = {}
    for op in flow.ops:
        reaching = set[str]().union(*(sources.get(name, ()) for name in op.input))
        sources |= {name: {names[name]} if name in names else reaching for name in op.output}
    return {layer.name: sources.get(layer.x, set()) for layer in layers}


def reasons_for_float(flow: Dataflow, layers: Sequence[Layer], calibration: Calibration) -> dict[str, str]:
    """A depthwise layer gains only by moving fewer bytes, so it must have an int8 convolution beside it."""
    reasons = {layer.name: reason for layer in layers if (reason := _own_reason(layer, calibration))}
    left = [layer for layer in layers if layer.is_conv and layer.name not in reasons]
    deep = {layer.name for layer in left if layer.groups == 1 or layer.depth > 1}
    before = _layers_before(flow, layers)
    feeding_deep = set[str]().union(*(before[name] for name in deep))
    for layer in left:
        if layer.name not in deep | feeding_deep and deep.isdisjoint(before[layer.name]):
            reasons[layer.name] = "it is depthwise, with no int8 convolution beside it"
    return reasons
