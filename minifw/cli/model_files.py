"""The forms in which a command takes a model, and the shapes of its inputs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from minifw.cli.array_files import read_arrays
from minifw.cli.inputs import Dims, InputRules, blame_shapes, by_input, converted, refuse_rearranged
from minifw.io.predictor_exporter import load_nets
from minifw.ops.shape_rules import MAX_RANK
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import FREE
from minifw.proto.files import FormatError, is_minidb, is_onnx
from minifw.proto.nets import TEXT_SUFFIXES
from minifw.tensor_types import FLOAT32, TensorType
from minifw.workspace.model import Model, listed
from minifw.workspace.predictor import Predictor

MAX_RANDOM_ELEMENTS = 1 << 28
NET_SUFFIXES = (".pb", *TEXT_SUFFIXES)
MODEL_SUFFIXES = (".onnx", ".minidb")
"""Of files that hold a whole model."""

model_argument = click.argument("paths", metavar="MODEL", nargs=-1, required=True, type=click.Path(path_type=Path))
shape_option = click.option(
    "--shape", "shapes", multiple=True, metavar="[NAME=]1,3,224,224", help="An input's shape, if the model has none."
)
device_option = click.option("--device", default="cpu", show_default=True, help="cpu, cuda or cuda:N.")
MODEL_HELP = "MODEL is a folder, an init net and a predict net, a predictor minidb or an ONNX file."


def _net_among(files: Sequence[Path], role: str) -> list[Path]:
    """The init net or the predict net, if there is one. Its usual name beats others, such as predictions.txt."""
    nets = [path for path in files if role in path.stem.lower() and path.suffix.lower() in NET_SUFFIXES]
    nets = [path for path in nets if path.stem.lower() == f"{role}_net"] or nets
    if len({path.stem for path in nets}) > 1:
        raise FormatError(f"{nets[0].parent} has several {role} nets ({listed(x.name for x in nets)}); name the files")
    return sorted(nets, key=lambda path: NET_SUFFIXES.index(path.suffix.lower()))[:1]


def _in_folder(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    nets = _net_among(files, "init") + _net_among(files, "predict")
    models = [path for path in files if path.suffix.lower() in MODEL_SUFFIXES]
    if len(nets) == 2 or (nets and not models):
        return nets
    if not models:
        raise FormatError(f"{folder} holds no model: expected init_net.pb and predict_net.pb, or one model file")
    if len(models) > 1:
        raise FormatError(f"{folder} holds several models ({listed(x.name for x in models)}); name one")
    return models


def _parse_shape(text: str) -> tuple[str, Dims]:
    name, _, dims = text.rpartition("=")
    words = [word for word in re.split(r"[,\s]+|(?<=\d)x(?=\d)", dims.strip("()[] ")) if word]
    if len(words) > MAX_RANK or not all(re.fullmatch(r"[0-9]{1,10}|[^\W\d]\w*", word) for word in words):
        raise ValueError(f"--shape takes sizes or names between commas, as in data=batch,3,224,224; got {text!r}")
    return name, tuple(int(word) if word.isdigit() else word for word in words)


def _named_dims(name: str, x: TensorType) -> Dims:
    return tuple(n if n != FREE else f"{name}_{i}" if i else "batch" for i, n in enumerate(x.shape))


class Source:
    """A model that a command was given, with its `--shape` options, or with the `files` of its `--input` options."""

    def __init__(self, paths: Sequence[Path], shapes: Sequence[str] = (), files: Sequence[str] | None = None) -> None:
        if len(paths) > 2:
            raise ValueError(f"a model is one path, or an init net and a predict net; got {len(paths)} paths")
        self._shape_options = dict(map(_parse_shape, shapes))
        self._files = files
        self._given: dict[str, Dims] = {}
        self.arrays: dict[str, Any] = {}
        """The inputs from the files, in the types that the model takes."""
        self.onnx: Path | None = None
        self.model = model = self._open(paths)
        self._rules = InputRules(model)
        stated = {name: _named_dims(name, x) for name, x in model.input_types.items()}
        if not self.onnx:  # whose import needs them earlier
            self._read_inputs(model.inputs, stated)
        self.dims = stated | self._given
        """The inputs' shapes, where known. A name stands for any size."""
        if self.arrays:
            self._fit_arrays(stated)
        elif self._given:
            self._fit_shapes(stated)

    def _read_inputs(self, inputs: Sequence[str], stated: dict[str, Dims]) -> None:
        if self._files is not None:
            self.arrays = read_arrays(self._files, inputs)
        self._given = {name: x.shape for name, x in self.arrays.items()} | by_input(self._shape_options, inputs)
        refuse_rearranged(self._given, stated)

    def _fit_shapes(self, stated: dict[str, Dims]) -> None:
        types = self.input_types()
        self._rules.fit([types], stated)
        with_free_sizes = self._given.keys() - types.keys()
        refuse_rearranged(self._given, self._rules.first_layer_shapes(with_free_sizes))

    def _fit_arrays(self, stated: dict[str, Dims]) -> None:
        choices = [
            {name: TensorType(x.shape, dtypes[name]) for name, x in self.arrays.items()}
            for dtypes in self._rules.dtype_choices({name: x.dtype for name, x in self.arrays.items()})
        ]
        types = self._rules.fit(choices, stated)
        self.arrays = {name: converted(name, x, types[name].dtype) for name, x in self.arrays.items()}

    def _open(self, paths: Sequence[Path]) -> Model:
        is_lmdb = (paths[0] / "data.mdb").exists()
        if len(paths) == 1 and paths[0].is_dir() and not is_lmdb:
            paths = _in_folder(paths[0])
        if len(paths) == 2:
            return Model(paths[0], paths[1])
        path, head = paths[0], b""
        if not is_lmdb:
            with path.open("rb") as file:
                head = file.read(16)
        if is_lmdb or is_minidb(head):
            model = Model(*load_nets(path, "lmdb" if is_lmdb else "minidb"))
        elif is_onnx(head):
            self.onnx = path
            model = self._import(path)
        else:
            model = Model(NetDef(), path)
        model.label = str(path)
        return model

    def _import(self, path: Path) -> Model:
        from minifw.io.onnx import ConversionError, from_onnx, onnx_inputs

        inputs = onnx_inputs(path)
        stated = {name: tuple("?" if n is None else n for n in d) for name, d in inputs.items() if d is not None}
        self._read_inputs(list(inputs), stated)
        try:
            return Model(*from_onnx(path, self._given))
        except ConversionError as failure:
            blame_shapes(self._given, stated, failure)
            raise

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

    def known_types(self) -> dict[str, TensorType]:
        """The types of the weights and the inputs, found without running anything."""
        return self._rules.weights | self.input_types()

    def require_shapes(self, known: Sequence[str]) -> None:
        if unknown := [name for name in self.model.inputs if name not in known]:
            raise ValueError(f"the shape of {listed(unknown)} is not known; add --shape {unknown[0]}=1,3,224,224")

    def random_inputs(self) -> dict[str, Any]:
        """Uniform in [0, 1) for floats, and zeros otherwise, which are valid as indices."""
        self.require_shapes(list(types := self.input_types()))
        if large := [f"{name} {x.shape}" for name, x in types.items() if x.size > MAX_RANDOM_ELEMENTS]:
            raise ValueError(f"input {large[0]} is too large; the limit is {MAX_RANDOM_ELEMENTS} elements")
        generator = np.random.default_rng(0)
        return {name: generator.random(x.shape, np.float32).astype(x.dtype) for name, x in types.items()}

    def predictor(self, device: str = "cpu") -> Predictor:
        self.require_weights()
        return Predictor(self.model.init_net, self.model.predict_net, device, self.model.inputs, self.model.outputs)

    def require_weights(self) -> None:
        if self.model.missing and not self.model.init_net.op and self.model.init_label == "the init net":
            raise FormatError(f"{self.model.label} is a net without weights; give its init net before it")
        self.model.refuse_incomplete()
