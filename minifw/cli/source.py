"""The model that a command was given, and the shapes of its inputs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from minifw.cli.array_files import Place
from minifw.cli.images import ImageSettings
from minifw.cli.inputs import Dims, InputRules, by_input, converted, refuse_rearranged
from minifw.io.layers import Outline, layers
from minifw.io.loading import is_onnx_model, model_files, open_model, require_weights
from minifw.ops.shape_rules import MAX_RANK
from minifw.proto.declarations import FREE, declared_interface
from minifw.proto.precision import PRECISIONS, Precision
from minifw.refusals import listed
from minifw.tensor_types import FLOAT32, TensorType
from minifw.workspace.model import Model
from minifw.workspace.predictor import Predictor

MAX_RANDOM_ELEMENTS = 1 << 28

model_argument = click.argument("paths", metavar="MODEL", nargs=-1, required=True, type=click.Path(path_type=Path))
shape_option = click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="[NAME=]1,3,224,224",
    help="An input's shape in place of the model's own, or one named size.",
)
device_option = click.option("--device", default="cpu", show_default=True, help="cpu, cuda or cuda:N.")
precision_option = click.option(
    "--precision", type=click.Choice(PRECISIONS), help="To which products may round their factors.  [default: float32]"
)
MODEL_HELP = "MODEL is an ONNX file, or a Caffe2 model: a folder, an init net and a predict net, or a minidb."


def _parse_shape(text: str) -> tuple[str, Dims]:
    name, _, dims = text.rpartition("=")
    words = [word for word in re.split(r"[,\s]+|(?<=\d)x(?=\d)", dims.strip("()[] ")) if word]
    if len(words) > MAX_RANK or not all(re.fullmatch(r"[0-9]{1,10}|[^\W\d]\w*", word) for word in words):
        raise ValueError(f"--shape takes sizes or names between commas, as in data=batch,3,224,224; got {text!r}")
    return name, tuple(int(word) if word.isdigit() else word for word in words)


def onnx_file(paths: Sequence[Path]) -> Path | None:
    """The model's file, if that is an ONNX file."""
    files = model_files(*paths)
    return files[0] if is_onnx_model(files) else None


def named_dims(name: str, shape: Iterable[int | str | None]) -> Dims:
    """With a name for each free size."""
    return tuple((f"{name}_{i}" if i else "batch") if n in (None, FREE) else n for i, n in enumerate(shape))


def _stated_dims(model: Model) -> dict[str, Dims]:
    shapes: dict[str, Any] = {name: x.shape for name, x in model.input_types.items()}
    shapes |= {name: x.shape for name, x in declared_interface(model.predict_net).items() if name in shapes and x.shape}
    return {name: named_dims(name, shape) for name, shape in shapes.items()}


def given_dims(options: Sequence[str], inputs: Sequence[str], stated: Mapping[str, Dims]) -> dict[str, Dims]:
    """The shapes that `--shape` options give. Each names an input, or a free size of the `stated` shapes."""
    parsed = dict(map(_parse_shape, options))
    free = {n for dims in stated.values() for n in dims if isinstance(n, str)} - {*inputs}
    sizes: dict[int | str, int | str] = {name: parsed.pop(name)[0] for name in free if len(parsed.get(name, ())) == 1}
    given = {name: tuple(sizes.get(n, n) for n in dims) for name, dims in stated.items() if sizes.keys() & {*dims}}
    given |= by_input(parsed, inputs)
    refuse_rearranged(given, stated)
    return given


def shape_advice(name: str, dims: Dims | None) -> str:
    """The option that would settle an input's shape."""
    free = [n for n in (dims or ())[1:] if isinstance(n, str)]
    if len(free) == 1:
        return f"add --shape {free[0]}=128"
    if not dims:
        return f"add --shape {name}=1,3,224,224"
    sizes = (n if isinstance(n, int) else 224 if i else 1 for i, n in enumerate(dims))
    return f"add --shape {name}={','.join(map(str, sizes))}"


class Source:
    """A model that a command was given, with its `--shape` options."""

    def __init__(self, paths: Sequence[Path], shapes: Sequence[str] = ()) -> None:
        self.onnx = onnx_file(paths)
        self.model = open_model(*paths)
        self._stated = _stated_dims(self.model)
        self.given = given_dims(shapes, self.model.inputs, self._stated)
        """The shapes from the options."""
        self.dims = self._stated | self.given
        """The inputs' shapes, where known. A name stands for any size."""
        if self.given and self.onnx:
            self.model = open_model(*paths, input_shapes=self.given)
        self._rules = InputRules(self.model)
        if unstated := self.given.keys() - self._stated.keys():
            self._rules.fit([self.input_types()], self._stated)
            with_free_sizes = unstated - self.input_types().keys()
            refuse_rearranged(self.given, self._rules.first_layer_shapes(with_free_sizes))

    def replace_model(self, model: Model) -> None:
        """By one with the same inputs, which may state more of their shapes."""
        self.model = model
        self.dims = _stated_dims(model) | self.dims

    def read_inputs(self, places: Mapping[str, Place], images: ImageSettings) -> dict[str, Any]:
        """The inputs from their files, in the types that the model takes."""
        wanted = self._rules.first_layer_shapes(places) | self.dims
        arrays = {
            name: images.read(x.path, name, wanted.get(name), self.dtype(name)) if x.is_image else x.read_array()
            for name, x in places.items()
        }
        refuse_rearranged({name: x.shape for name, x in arrays.items()}, self.dims)
        choices = [
            {name: TensorType(x.shape, dtypes[name]) for name, x in arrays.items()}
            for dtypes in self._rules.dtype_choices({name: x.dtype for name, x in arrays.items()})
        ]
        types = self._rules.fit(choices, self.dims)
        return {name: converted(name, x, types[name].dtype) for name, x in arrays.items()}

    def outline(self) -> Outline:
        model = self.model
        types = self._rules.weights | self.input_types()
        weights = {name: types.get(name) for name in model.needs if name not in model.inputs}
        found = list(layers(model.predict_net.op, types))
        return Outline(model.predict_net.name, found, model.inputs, model.outputs, weights)

    def dtype(self, name: str) -> np.dtype[Any]:
        return self.model.input_types.get(name, TensorType((), FLOAT32)).dtype

    def input_types(self) -> dict[str, TensorType]:
        """The inputs whose shapes are known, with 1 for a free batch."""
        shapes = {x: [1 if isinstance(n, str) and not i else n for i, n in enumerate(d)] for x, d in self.dims.items()}
        return {
            name: TensorType(tuple(map(int, shape)), self.dtype(name))
            for name, shape in shapes.items()
            if not any(isinstance(n, str) for n in shape)
        }

    def require_shapes(self, known: Sequence[str]) -> None:
        if unknown := [name for name in self.model.inputs if name not in known]:
            advice = shape_advice(unknown[0], self.dims.get(unknown[0]))
            raise ValueError(f"the shape of {listed(unknown)} is not known; {advice}")

    def random_inputs(self) -> dict[str, Any]:
        """Uniform in [0, 1) for floats, and zeros otherwise, which are valid as indices. A mask holds ones."""
        self.require_shapes(list(types := self.input_types()))
        if large := [f"{name} {x.shape}" for name, x in types.items() if x.size > MAX_RANDOM_ELEMENTS]:
            raise ValueError(f"input {large[0]} is too large; the limit is {MAX_RANDOM_ELEMENTS} elements")
        generator = np.random.default_rng(0)
        return {
            name: np.ones(x.shape, x.dtype) if "mask" in name else generator.random(x.shape, np.float32).astype(x.dtype)
            for name, x in types.items()
        }

    def exported(self) -> bytes:
        """As an ONNX file."""
        from minifw.io.onnx import to_onnx

        self.require_shapes(list(self.dims))
        return bytes(to_onnx(self.model.init_net, self.model.predict_net, self.dims).SerializeToString())

    def predictor(self, device: str = "cpu", precision: Precision | None = None) -> Predictor:
        self.require_runnable()
        return Predictor.of(self.model, device, precision)

    def require_runnable(self) -> None:
        require_weights(self.model)
        if self.given:
            self._rules.fit([self.input_types()], self._stated)
