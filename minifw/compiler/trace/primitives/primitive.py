"""What makes an array function a primitive."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec

from minifw.tensor_types import Array, ArrayModule

P = ParamSpec("P")


class Primitive(Generic[P]):
    """On real arrays it runs its definition. On symbolic ones, the back end's lowering for it takes over."""

    def __init__(self, definition: Callable[Concatenate[ArrayModule, P], Array]) -> None:
        self.definition = definition
        self.name = definition.__name__
        self.__doc__ = definition.__doc__

    def __repr__(self) -> str:
        return self.name

    def __call__(self, xp: ArrayModule, /, *args: P.args, **kwargs: P.kwargs) -> Array:
        if isinstance(xp, Recorder):
            return xp.record_primitive(self, *args, **kwargs)
        return self.definition(xp, *args, **kwargs)


class Recorder(ABC):
    """A stand-in for an array module, whose arrays have no elements to compute with."""

    @abstractmethod
    def record_primitive(self, primitive: Primitive[...], *args: Any) -> Array:
        """The result of a call of a primitive."""

    @abstractmethod
    def record_check(self, ok: Array) -> None:
        """Note that a run must be refused unless all of `ok` is true."""
