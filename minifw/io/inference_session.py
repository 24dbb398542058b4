"""onnxruntime's interface for serving, so that a script changes only its import."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from minifw.backends.registry import gpu_count
from minifw.io.loading import load
from minifw.proto.declarations import BlobInfo, InputShapes
from minifw.refusals import listed
from minifw.tensor_types import STRING, Array

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class NodeArg(NamedTuple):
    name: str
    shape: list[int | str | None]
    type: str
    """Such as "tensor(float)"."""

    @classmethod
    def of(cls, blob: BlobInfo) -> Self:
        kind = "undefined" if blob.dtype is None else _TYPE_NAMES.get(blob.dtype.name, blob.dtype.name)
        return cls(blob.name, list(blob.shape or ()), f"tensor({kind})")


def _first_usable(providers: Iterable[Any]) -> tuple[str, str]:
    """The name of a provider, and its device. As in onnxruntime, the CPU stands in if no other can be used."""
    for provider in providers:
        name, options = (provider, dict[str, Any]()) if isinstance(provider, str) else provider
        if name == "CPUExecutionProvider":
            break
        if name == "CUDAExecutionProvider" and gpu_count():
            return name, f"cuda:{int(options.get('device_id', 0))}"
    return "CPUExecutionProvider", "cpu"


def _with_text(y: Array) -> Array:
    return np.vectorize(bytes.decode, otypes=[STRING])(y) if y.dtype == STRING else y


class InferenceSession:
    """A model from whatever `load` takes. Of `sess_options`, only `intra_op_num_threads` has an effect."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        input_shapes: InputShapes | None = None,
    ) -> None:
        if providers and provider_options:
            providers = list(zip(providers, provider_options, strict=True))
        self._provider, device = _first_usable(providers or ())
        threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        self._predictor = load(path_or_bytes, device=device, input_shapes=input_shapes, threads=threads)
        self._positions = {name: i for i, name in enumerate(self._predictor.outputs)}
        self._dtypes = {x.name: x.dtype for x in self._predictor.input_info}

    def get_inputs(self) -> list[NodeArg]:
        return [*map(NodeArg.of, self._predictor.input_info)]

    def get_outputs(self) -> list[NodeArg]:
        return [*map(NodeArg.of, self._predictor.output_info)]

    def get_providers(self) -> list[str]:
        return [self._provider]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """The named outputs, or all if none are named. A list in the feed takes its input's element type."""
        if unknown := [name for name in output_names or () if name not in self._positions]:
            raise ValueError(f"the model has no output {listed(unknown)}; its outputs are {listed(self._positions)}")
        feed = {name: np.array(x, self._dtypes.get(name)) if type(x) is list else x for name, x in input_feed.items()}
        results = self._predictor.run(feed)
        return [_with_text(results[self._positions[name]]) for name in output_names or self._predictor.outputs]
