"""What quantising did to a model."""

from typing import NamedTuple

from minifw.io.quantizing.movement import Movement


class LayerReport(NamedTuple):
    name: str
    """Of its output in the float model."""
    cost: float | None
    """The largest error of any output if this layer alone is int8. None if it was never to be."""
    why_float: str | None
    """None if it is int8."""


class Report(NamedTuple):
    outputs: list[Movement]
    layers: list[LayerReport]
    """With the costliest first."""
    calibrated_on: int
    """A number of examples, as are the next two."""
    measured_on: int
    costs_measured_on: int
    measured_data: str
    """Which examples the outputs' movement was measured on, in words."""
