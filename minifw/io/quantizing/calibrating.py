"""Watching a float model's blobs as it runs on examples."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from minifw.io.quantizing.dataflow import Dataflow
from minifw.io.quantizing.examples import Batch
from minifw.io.quantizing.filters import Filters, quantize_filters
from minifw.io.quantizing.layers import Layer
from minifw.io.quantizing.placing import Placement
from minifw.io.quantizing.ranges import Code, Histogram, best_code
from minifw.tensor_types import Array
from minifw.workspace.predictor import Predictor


@dataclass
class _Totals:
    """Of one layer, over all examples."""

    channel_sums: Array = 0.0
    read: int = 0
    """A number of elements, as is the next."""
    written: int = 0

    def add(self, layer: Layer, x: Array) -> None:
        if x.size:  # a detector may have found no boxes
            self.channel_sums += layer.channel_sums(x)
            self.read += x.size
            self.written += layer.result_size(x)


class Calibration:
    """What it learns serves this placement, and that of any fewer layers. Its memory does not grow with the data."""

    def __init__(self, flow: Dataflow, placement: Placement, examples: Iterable[Batch]) -> None:
        self.count = 0
        self.histograms = {name: Histogram() for name in sorted(placement.coded)}
        self._totals = {layer: _Totals() for layer in placement.layers}
        self._codes: dict[tuple[str, ...], Code] = {}
        predictor = Predictor.of(flow.model(self.histograms))
        only_pooled = placement.only_pooled()
        for example in examples:
            self.count += 1
            blobs = dict(zip(self.histograms, example.run(predictor), strict=True))
            for name, x in blobs.items():
                numbers = x[x != -np.inf] if name in only_pooled else x
                if not np.isfinite(numbers).all():
                    wrong = numbers[~np.isfinite(numbers)][0]
                    raise ValueError(f"blob {name!r} holds {wrong} when the model runs on {example.label}")
                self.histograms[name].add(numbers)
            for layer, totals in self._totals.items():
                totals.add(layer, blobs[layer.x])

    def multiply_adds(self, layer: Layer) -> float:
        """For an average example."""
        return float(self._totals[layer].written * layer.w[0].size / self.count)

    def intensity(self, layer: Layer) -> float:
        """Its multiply-adds for each element that it reads or writes."""
        totals = self._totals[layer]
        return self.multiply_adds(layer) * self.count / (totals.read + totals.written)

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
        totals = self._totals[layer]
        pixels = totals.read // len(totals.channel_sums)
        return quantize_filters(layer, x.scale, totals.channel_sums / pixels)
