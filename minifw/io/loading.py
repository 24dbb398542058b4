"""Opening a model in any of its forms."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from minifw.io.translations import translated
from minifw.proto.caffe2_pb2 import DeviceOption, NetDef
from minifw.proto.declarations import InputShapes
from minifw.proto.files import FormatError, is_minidb, is_onnx, refuse_foreign
from minifw.proto.nets import TEXT_SUFFIXES, is_path
from minifw.proto.precision import Precision
from minifw.refusals import listed
from minifw.workspace.model import Model
from minifw.workspace.predictor import Predictor

NET_SUFFIXES = (".pb", *TEXT_SUFFIXES)
MODEL_SUFFIXES = (".onnx", ".minidb")
"""Of files that hold a whole model."""
_HEAD_BYTES = 16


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
        for weights in (path for path in files if path.suffix.lower() == ".safetensors"):
            refuse_foreign(_head(weights), weights)
        raise FormatError(f"{folder} holds no model: expected init_net.pb and predict_net.pb, or one model file")
    if len(models) > 1:
        raise FormatError(f"{folder} holds several models ({listed(x.name for x in models)}); name one")
    return models


def _is_lmdb(path: Path) -> bool:
    return (path / "data.mdb").exists()


def _head(source: Any) -> bytes:
    if isinstance(source, bytes):
        return source[:_HEAD_BYTES]
    if not is_path(source) or _is_lmdb(Path(source)):
        return b""
    with open(source, "rb") as file:
        return file.read(_HEAD_BYTES)


def model_files(*sources: Any) -> Sequence[Any]:
    """The one source of a whole model, or those of its two nets. A folder gives way to the files in it."""
    if len(sources) not in (1, 2):
        raise ValueError(f"a model is one path, or an init net and a predict net; got {len(sources)} paths")
    if len(sources) == 1 and is_path(sources[0]) and (path := Path(sources[0])).is_dir() and not _is_lmdb(path):
        return _in_folder(path)
    return sources


def is_onnx_model(sources: Sequence[Any]) -> bool:
    """For the result of `model_files`."""
    return len(sources) == 1 and (hasattr(sources[0], "opset_import") or is_onnx(_head(sources[0])))


def _nets(sources: Sequence[Any], input_shapes: InputShapes | None) -> Sequence[Any]:
    if is_onnx_model(sources):
        from minifw.io.onnx import from_onnx

        return from_onnx(sources[0], input_shapes)
    if input_shapes:
        raise ValueError("input_shapes is for ONNX models. Nets take whatever sizes their operators allow")
    if len(sources) == 2:
        return sources
    [source] = sources
    if is_path(source) and (_is_lmdb(Path(source)) or is_minidb(_head(source))):
        from minifw.io.predictor_exporter import load_nets

        return load_nets(source, "lmdb" if _is_lmdb(Path(source)) else "minidb")
    return NetDef(), source


def _labelled(model: Model, sources: Sequence[Any]) -> Model:
    if len(sources) == 1 and is_path(sources[0]):
        model.label = os.fspath(sources[0])
    return model


def open_model(*sources: Any, input_shapes: InputShapes | None = None) -> Model:
    """The two nets of whatever `load` takes. A predict net alone gets an empty init net."""
    files = model_files(*sources)
    return _labelled(Model(*_nets(files, input_shapes)), files)


def require_weights(model: Model) -> None:
    if model.missing and not model.init_net.op and model.init_label == "the init net":
        raise FormatError(f"{model.label} is a net without weights; give its init net before it")
    model.refuse_incomplete()


def runnable_model(*sources: Any, input_shapes: InputShapes | None, outputs: Iterable[Any] | None = None) -> Model:
    """The model that `load` runs. The weights of an ONNX model stay arrays, and are in no init net."""
    files = model_files(*sources)
    if is_onnx_model(files):
        net, weights = translated(files[0], input_shapes or {})
        opened = _labelled(Model(NetDef(), net, outputs=outputs, arrays=weights), files)
    else:
        init_net, net = _nets(files, input_shapes)
        opened = _labelled(Model(init_net, net, outputs=outputs), files)
    require_weights(opened)
    return opened


def load(
    *model: Any,
    device: str | DeviceOption | None = None,
    input_shapes: InputShapes | None = None,
    outputs: Iterable[Any] | None = None,
    precision: Precision | None = None,
    threads: int | None = None,
) -> Predictor:
    """A `Predictor` for an ONNX model, a predictor database, an init net and a predict net, or a folder with one.

    An ONNX model or a net may also be a message or bytes. `input_shapes` overrides the shapes that an ONNX model
    states, with None for a free size. `device`, `outputs`, `precision` and `threads` are as for `Predictor`.
    """
    return Predictor.of(runnable_model(*model, input_shapes=input_shapes, outputs=outputs), device, precision, threads)
