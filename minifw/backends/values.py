"""A tensor in a device's memory: an immutable value, and the form by which plans are looked up."""

import itertools
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from minifw import tuning
from minifw.system.devices import CPU, Device
from minifw.system.locks import planning
from minifw.tensor_types import OPAQUE, Array, DType, Shape, TensorType


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """Everything about a value but its elements. Forms are interned, so they compare by identity, which is quick."""

    type: TensorType
    device: Device
    strides: Shape | None
    """In elements, for a private layout: dense, with the axes permuted. None is row-major."""


@lru_cache(maxsize=tuning.REMEMBERED_FORMS)
def form_of(shape: Shape, dtype: DType, device: Device = CPU, strides: Shape | None = None) -> Form:
    return Form(TensorType(shape, dtype), device, strides)


OPAQUE_FORM = Form(OPAQUE, CPU, None)
next_serial = itertools.count().__next__


class Value:
    """A tensor that never changes, or with `OPAQUE_FORM` any Python object."""

    __slots__ = ("address", "data", "form", "prepared", "serial")

    def __init__(self, data: Array, form: Form) -> None:
        self.data = data
        self.form = form
        self.serial = next_serial()
        self.address = 0  # of the first element, once a back end has asked
        self.prepared: MutableMapping[Any, Any] | None = None  # what kernels derived from it, which dies with it

    def frozen(self) -> "Value":
        """The same elements, in an array that a user's operator cannot write."""
        return self


class Writable(Value):
    """An array that a `Predictor`'s caller has, or will have. Only a bound executable takes it without `frozen`."""

    __slots__ = ()

    def __init__(self, data: NDArray[Any], form: Form) -> None:
        """Nothing is ever derived from it, so it is spared the rest."""
        self.data = data
        self.form = form
        self.address = 0

    def frozen(self) -> Value:
        view = self.data.view()
        view.setflags(write=False)
        return Value(view, self.form)


class Releasable(Value):
    """A `Predictor`'s weight. Once it is packed for a kernel it needs no memory of its own, for it can be unpacked.

    Whoever asks for its `data` keeps that in memory for good. `borrowed` does not.
    """

    __slots__ = ("_source",)

    def __init__(self, value: Value) -> None:
        super().__init__(None, value.form)
        del self.data
        array = value.data
        self._source: Callable[[], Array] = lambda: array

    def borrowed(self) -> Array:
        with suppress(AttributeError):
            return object.__getattribute__(self, "data")
        return self._source()

    def release(self, unpack: Callable[[], Array]) -> None:
        self._source = unpack

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        with planning:  # so that there is one array, whose address may be remembered
            self.data = self.borrowed()
        return self.data
