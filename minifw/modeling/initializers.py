"""How a parameter gets its first value, and what kind of parameter it is."""

from collections.abc import Sequence
from typing import Any

from minifw.core import BlobReference, Net


class ParameterTags:
    WEIGHT = "WEIGHT"
    """Subject to weight decay."""
    BIAS = "BIAS"
    COMPUTED_PARAM = "COMPUTED_PARAM"
    """Updated by the forward pass and not by the optimizer, as batch norm's statistics are."""


class Initializer:
    """A fill operator and its arguments, such as `Initializer("GaussianFill", std=0.1)`."""

    def __init__(self, operator_name: str | None = None, **kwargs: Any) -> None:
        self.operator_name, self.operator_kwargs = operator_name, kwargs

    def create_param(self, param_name: BlobReference, init_net: Net, shape: Sequence[int]) -> None:
        if self.operator_name is None:
            raise ValueError(f"the initializer of {str(param_name)!r} names no fill operator")
        getattr(init_net, self.operator_name)([], param_name, shape=shape, **self.operator_kwargs)


class ExternalInitializer(Initializer):
    """The value comes from elsewhere: a file, another net, or an earlier layer of the same name."""

    def create_param(self, param_name: BlobReference, init_net: Net, shape: Sequence[int]) -> None:
        """There is nothing to fill."""
