"""The data that a model is calibrated and measured on, one example at a time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from minifw.core.reference import blob_name
from minifw.ops.errors import OperatorError
from minifw.proto.declarations import FREE
from minifw.proto.nets import is_path
from minifw.refusals import listed
from minifw.tensor_types import FLOAT32, FLOAT64, Array, TensorType
from minifw.workspace.model import Model
from minifw.workspace.predictor import Predictor

HELD_OUT_PERIOD = 5
"""One example in so many is held out at first."""
MOST_HELD_OUT = 128
_SAME = 1e-3
"""The largest difference, as a share of the largest element, that the size of a batch may make to an output."""


class Batch(NamedTuple):
    """Inputs, with what messages call them."""

    label: str
    inputs: dict[str, Array]

    def rows(self, start: int, stop: int) -> "Batch":
        return Batch(self.label, {name: x[start:stop] for name, x in self.inputs.items()})

    def copied(self) -> "Batch":
        """To keep, since a loader may reuse its arrays, and a row would keep its whole batch."""
        return Batch(self.label, {name: x.copy() for name, x in self.inputs.items()})

    def run(self, predictor: Predictor) -> list[Any]:
        try:
            return predictor.run(self.inputs)
        except OperatorError as problem:
            raise ValueError(f"the model cannot run on {self.label}: {problem}") from None


def _is_close(y: Array, wanted: Array) -> bool:
    if y.shape != wanted.shape or wanted.dtype.kind != "f":
        return np.array_equal(y, wanted)
    return np.allclose(y, wanted, rtol=0, atol=_SAME * abs(wanted[np.isfinite(wanted)]).max(initial=0))


class Examples:
    """It cuts batches into their rows, if the model treats those apart, so that few activations are held at once."""

    def __init__(self, model: Model, predictor: Predictor) -> None:
        self._model = model
        self._predictor = predictor
        self._has_rows: bool | None = None
        self._types: dict[str, TensorType | None] = {}

    def _by_name(self, label: str, given: Any) -> dict[str, Any]:
        names = self._model.inputs
        if is_path(given):
            raise TypeError(f"{label} must hold arrays; got the path {str(given)!r}, which only the command reads")
        if isinstance(given, Mapping):
            arrays = {blob_name(name): x for name, x in given.items()}
            if arrays.keys() >= {*names}:
                return {name: arrays[name] for name in names}
            found = listed(arrays)
        else:
            items = given if isinstance(given, list | tuple) else [given]
            if len(items) == len(names):
                return dict(zip(names, items, strict=True))
            found = f"{len(items)} array(s)"
        raise ValueError(f"the model's inputs are {listed(names)}, but {label} has {found}")

    def _checked(self, label: str, name: str, given: Any) -> Array:
        x = np.asarray(given)
        stated = self._model.input_types.get(name)
        if x.dtype == FLOAT64 and (stated is None or stated.dtype == FLOAT32):
            x = x.astype(FLOAT32)
        if x.dtype.kind == "f" and not x.max(initial=0) < np.inf:  # a mask may hold -inf
            raise ValueError(f"input {name!r} holds {x.max()} in {label}")
        return x

    def _batches(self, data: Any, role: str) -> Iterator[Batch]:
        is_single = hasattr(data, "shape") or isinstance(data, Mapping) or is_path(data)
        if not is_single and not isinstance(data, Iterable):
            raise TypeError(f"the {role} data must be an array, a dict of arrays or an iterable of such; got {data!r}")
        for i, given in enumerate([data] if is_single else data):
            label = f"the {role} data" if is_single else f"{role} batch {i}"
            label, given = given if isinstance(given, Batch) else (label, given)
            inputs = {name: self._checked(label, name, x) for name, x in self._by_name(label, given).items()}
            if not any(x.size for x in inputs.values()):
                shapes = ", ".join(f"{name!r} has the shape {x.shape}" for name, x in inputs.items())
                raise ValueError(f"{label} is empty: {shapes or 'the model has no inputs'}")
            yield Batch(label, inputs)

    def _treats_rows_apart(self, batch: Batch) -> bool:
        """Tried on the first two. A sequence whose steps come first fails this."""
        try:
            first, second = (self._predictor.run(batch.rows(i, i + 1).inputs) for i in range(2))
            joined = [np.concatenate(pair) for pair in zip(first, second, strict=True)]
        except (OperatorError, ValueError):
            return False
        try:
            together = self._predictor.run(batch.rows(0, 2).inputs)
        except OperatorError:
            return True  # it takes only one at a time
        return all(map(_is_close, joined, together))

    def _note_types(self, example: Batch) -> None:
        for name, x in example.inputs.items():
            known = self._types.setdefault(name, TensorType(x.shape, x.dtype))
            if known is None or known.ndim != x.ndim:
                self._types[name] = None
            else:
                shape = tuple(m if m == n else FREE for m, n in zip(known.shape, x.shape, strict=True))
                self._types[name] = TensorType(shape, x.dtype)

    def each(self, data: Any, role: str) -> Iterator[Batch]:
        """`role` says in messages what the data are for."""
        is_empty = True
        for batch in self._batches(data, role):
            is_empty = False
            lengths = {len(x) if x.ndim else 1 for x in batch.inputs.values()}
            count = lengths.pop() if len(lengths) == 1 else 1
            if count > 1 and self._has_rows is None:
                self._has_rows = self._treats_rows_apart(batch)
            for example in (batch.rows(i, i + 1) for i in range(count)) if count > 1 and self._has_rows else [batch]:
                self._note_types(example)
                yield example
        if is_empty:
            raise ValueError(f"there are no {role} data")

    def input_types(self) -> dict[str, TensorType | None]:
        """As the model states them, or else as the examples had them, with a free batch if that seems to be one."""
        types = dict(self._types)
        for name, x in types.items():
            if x and x.shape[:1] == (1,) and self._has_rows is not False:
                types[name] = TensorType((FREE, *x.shape[1:]), x.dtype)
        return types | self._model.input_types


def holding_out(examples: Iterable[Batch], held: list[Batch]) -> Iterator[Batch]:
    """The examples but for some, evenly spread, which go into `held`. Whenever that is full, it gives up half."""
    period = HELD_OUT_PERIOD
    for number, example in enumerate(examples, start=1):
        if number % period:
            yield example
            continue
        held.append(example.copied())
        if len(held) == MOST_HELD_OUT:
            yield from held[::2]
            del held[::2]
            period *= 2
