"""What `inspect` and `draw` show of a model, which need not be able to run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from minifw.cli.source import Source, given_dims, named_dims, onnx_file, shape_advice
from minifw.io.layers import Outline
from minifw.ops.schema import REGISTRY
from minifw.proto.declarations import BlobInfo, declared_interface
from minifw.proto.files import FormatError
from minifw.tensor_types import TensorType


class Survey(NamedTuple):
    outline: Outline
    source: Source | None
    """None for an ONNX model that cannot be imported. The outline then has ONNX's own nodes."""
    input_types: Mapping[str, TensorType]
    stated: Mapping[str, BlobInfo]
    """The inputs and outputs, with the names of their free sizes."""
    unsupported: Sequence[str]
    obstacles: Sequence[str]
    """Lines that say what stops it from running."""
    hints: Sequence[str] = ()
    """Lines that say how to see more."""


def _of_source(source: Source) -> Survey:
    model = source.model
    outline = source.outline()
    types = source.input_types()
    stated = declared_interface(model.predict_net)
    stated |= {name: BlobInfo(name, dims, source.dtype(name)) for name, dims in source.dims.items()}
    unsupported = sorted({op.type for op in (*model.init_net.op, *model.predict_net.op)} - {*REGISTRY})
    obstacles = [f"it cannot run: {layer.problem}" for layer in outline.layers if layer.problem]
    if unsupported:
        obstacles.append(f"unsupported operators: {', '.join(unsupported)}")
    if model.missing:
        obstacles.append(f"weights without values: {len(model.missing)}; give the init net too, to see the shapes")
    advice = dict.fromkeys(shape_advice(name, source.dims.get(name)) for name in model.inputs if name not in types)
    return Survey(outline, source, types, stated, unsupported, obstacles, [f"unknown shape: {x}" for x in advice])


def _of_onnx_file(path: Path, shapes: Sequence[str], failure: Exception) -> Survey:
    from minifw.io.onnx.outlining import interface_of, outline_of, read_structure, restate_shapes

    if not (model := read_structure(path)).graph.output:
        raise failure
    inputs, _ = interface_of(model)
    dims = {x.name: named_dims(x.name, x.shape) for x in inputs if x.shape is not None}
    if given := given_dims(shapes, [x.name for x in inputs], dims):
        restate_shapes(model, given)
    problems = getattr(failure, "problems", [])
    outline = outline_of(model, {place: str(reason) for _, place, reason in problems})
    stated = {x.name: x for blobs in interface_of(model) for x in blobs}
    unsupported = sorted({kind for kind, _, reason in problems if "operator is not supported" in str(reason)})
    return Survey(outline, None, {}, stated, unsupported, str(failure).splitlines())


def survey(paths: Sequence[Path], shapes: Sequence[str]) -> Survey:
    if not (path := onnx_file(paths)):
        return _of_source(Source(paths, shapes))
    from minifw.io.onnx import ConversionError

    try:
        return _of_source(Source(paths, shapes))
    except (ConversionError, FormatError) as failure:
        return _of_onnx_file(path, shapes, failure)
