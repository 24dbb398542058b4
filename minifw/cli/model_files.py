"""The forms in which a command takes a model, and the shapes of its inputs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from minifw.io.predictor_exporter import load_nets
from minifw.ops.types import FLOAT32, MAX_RANK, TensorType
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.files import FormatError, is_minidb, is_onnx
from minifw.proto.nets import TEXT_SUFFIXES
from minifw.workspace.explaining import infer_types
from minifw.workspace.model import FREE, Model, listed
from minifw.workspace.predictor import Predictor

MAX_RANDOM_ELEMENTS = 1 << 28

Dims = tuple[int | str, ...]

model_argument = click.argument("paths", metavar="MODEL", nargs=-1, required=True, type=click.Path(path_type=Path))
shape_option = click.option(
    "--shape", "shapes", multiple=True, metavar="[NAME=]1,3,224,224", help="An input's shape, if the model has none."
)
device_option = click.option("--device", default="cpu", show_default=True, help="cpu, cuda or cuda:N.")
MODEL_HELP = "MODEL is a folder, an init net and a predict net, a predictor minidb or an ONNX file."


def _in_folder(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    found = []
    for role in ("init", "predict"):
        nets = [path for path in files if role in path.stem and path.suffix in (".pb", *TEXT_SUFFIXES)]
        if len({path.stem for path in nets}) > 1:
            raise FormatError(f"{folder} has several {role} nets ({listed(x.name for x in nets)}); name the files")
        found += nets[:1]  # the binary one, if it is there in both forms
    if len(found := found or [path for path in files if path.suffix in (".onnx", ".minidb")]) not in (1, 2):
        raise FormatError(f"{folder} holds no model, or several: expected init_net.pb and predict_net.pb")
    if len(found) == 2 and found[0].suffix in (".onnx", ".minidb"):
        raise FormatError(f"{folder} holds several models ({listed(x.name for x in found)}); name one")
    return found


def _parse_shape(text: str) -> tuple[str, Dims]:
    name, _, dims = text.rpartition("=")
    words = [word for word in re.split(r"[,\s]+|(?<=\d)x(?=\d)", dims.strip("()[] ")) if word]
    if len(words) > MAX_RANK or not all(re.fullmatch(r"[0-9]{1,10}|[^\W\d]\w*", word) for word in words):
        raise ValueError(f"--shape takes sizes or names between commas, as in data=batch,3,224,224; got {text!r}")
    return name, tuple(int(word) if word.isdigit() else word for word in words)


class Source:
    """A model that a command was given, with its `--shape` options, or with `arrays` that may be its inputs."""

    def __init__(self, paths: Sequence[Path], shapes: Sequence[str] = (), arrays: Mapping[str, Any] = {}) -> None:
        if len(paths) > 2:
            raise ValueError(f"a model is one path, or an init net and a predict net; got {len(paths)} paths")
        self._given = dict(map(_parse_shape, shapes))
        self._offered = {name: x.shape for name, x in arrays.items()}
        self.onnx: Path | None = None
        self.model = model = self._open(paths)
        self.dims: dict[str, Dims] = {
            name: tuple(n if n != FREE else f"{name}_{i}" if i else "batch" for i, n in enumerate(x.shape))
            for name, x in model.input_types.items()
        } | self._shapes_of(model.inputs)
        """The inputs' shapes, where known. A name stands for any size."""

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
            from minifw.io.onnx import from_onnx, onnx_inputs

            self.onnx = path
            model = Model(*from_onnx(path, self._shapes_of(onnx_inputs(path))))
        else:
            model = Model(NetDef(), path)
        model.label = str(path)
        return model

    def _shapes_of(self, inputs: Sequence[str]) -> dict[str, Dims]:
        """The empty name stands for a model's only input."""
        given = {name: shape for name, shape in self._offered.items() if name in ("", *inputs)} | self._given
        if "" in given and len(inputs) != 1:
            raise ValueError(f"the model's inputs are {listed(inputs)}, so each needs its name, as in NAME=...")
        if unknown := [name for name in given if name not in ("", *inputs)]:
            raise ValueError(f"the model has no input {listed(unknown)}; its inputs are {listed(inputs)}")
        return {name or inputs[0]: shape for name, shape in given.items()}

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
        weights = infer_types(self.model.init_net.op, {})
        return {name: x for name, x in weights.items() if name not in self.model.inputs} | self.input_types()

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
