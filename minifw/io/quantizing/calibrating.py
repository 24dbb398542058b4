"""Watching a float model's blobs as it runs on examples."""

from collections.abc import Iterable

import numpy as np

from minifw.io.quantizing.dataflow import Dataflow
from minifw.io.quantizing.examples import Batch
from minifw.io.quantizing.filters import Filters, quantize_filters
from minifw.io.quantizing.layers import Layer
from minifw.io.quantizing.placing import Placement
from minifw.io.quantizing.ranges import Code, Histogram, best_code
from minifw.workspace.predictor import Predictor


class Calibration:
    """What it learns serves this placement, and that of any fewer layers. Its memory does not grow with the data."""

    def __init__(self, flow: Dataflow, placement: Placement, examples: Iterable[Batch]) -> None:
        self.count = 0
        self.histograms = {name: Histogram() for name in sorted(placement.coded)}
        names = [layer.name for layer in placement.layers]
        self._multiply_adds = dict.fromkeys(names, 0)
        self._sums = {layer.name: np.zeros(layer.depth * layer.groups) for layer in placement.layers}
        self._terms = dict.fromkeys(names, 0)
        self._codes: dict[tuple[str, ...], Code] = {}
        predictor = Predictor.of(flow.model(self.histograms))
        for example in examples:
            self.count += 1
            blobs = dict(zip(self.histograms, example.run(predictor), strict=True))
            for name, x in blobs.items():
                if not np.isfinite(x).all():
                    raise ValueError(
                        f"blob {name!r} holds {x[~np.isfinite(x)][0]} when the model runs on {example.label}"
                    )
                self.histograms[name].add(x)
            for layer in placement.layers:
                if (x := blobs[layer.x]).size:  # a detector may have found no boxes
                    self._multiply_adds[layer.name] += layer.multiply_adds(x)
                    self._sums[layer.name] += layer.channel_sums(x)
                    self._terms[layer.name] += x.size // len(self._sums[layer.name])

    def multiply_adds(self, layer: Layer) -> int:
        """For an average example."""
        return self._multiply_adds[layer.name] // self.count

    def codes(self, placement: Placement) -> dict[str, Code]:
        """For each coded blob."""
        computed_on = placement.computed_on()
        codes: dict[str, Code] = {}
        for family in placement.families():
            key = tuple(name for name in family if name in computed_on)
            if key not in self._codes:
                self._codes[key] = best_code([self.histograms[name] for name in key])
            codes |= dict.fromkeys(family, self._codes[key])
        return codes

    def filters(self, layer: Layer, x: Code) -> Filters:
        return quantize_filters(layer, x.scale, self._sums[layer.name] / self._terms[layer.name])
