"""Running a model in onnxruntime, and comparing results."""

import importlib.util
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from minifw.cli.inputs import Dims
from minifw.ops.quantized.int8.tensors import Int8Tensor

TOLERANCE = {2: 2e-2, 4: 1e-3, 8: 1e-3}
"""By the bytes of an output's elements: the largest difference allowed, as a share of its largest element."""


@contextmanager
def _attempt() -> Iterator[None]:
    try:
        yield
    except Exception as problem:  # its errors share no other base
        raise NotImplementedError(f"onnxruntime cannot run the model: {problem}") from None


def on_onnxruntime(
    model: Path | bytes,
    shapes: Mapping[str, Dims] | None = None,
    threads: int = 0,
    is_exact: bool = False,
    optimises: bool = True,
    seconds: float | None = None,
) -> Callable[[Mapping[str, Any]], list[Any]]:
    """A function from inputs to outputs, on the CPU. `shapes` replaces those that a file states.

    Unless it `is_exact`, it runs as it comes, and its sums of bytes can saturate. A run is given up after `seconds`.
    """
    if not importlib.util.find_spec("onnxruntime"):
        raise ModuleNotFoundError("this needs the onnxruntime package: pip install onnxruntime")
    import onnxruntime

    from minifw.io.onnx.outlining import restate_shapes
    from minifw.io.onnx.reading import read_model

    if shapes and isinstance(model, Path):
        message, _ = read_model(model)
        restate_shapes(message, shapes)
        model = message.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    if not optimises:  # its folding of nested Ifs on constants can crash the process
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if is_exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    with _attempt():
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(inputs: Mapping[str, Any]) -> list[Any]:
        with _attempt():
            return list(session.run(None, inputs))

    def run_in_time(inputs: Mapping[str, Any]) -> list[Any]:
        settings = onnxruntime.RunOptions()
        timer = threading.Timer(seconds or 0, setattr, (settings, "terminate", True))
        try:
            timer.start()
            with _attempt():
                return list(session.run(None, inputs, settings))
        except NotImplementedError:
            if settings.terminate:
                raise NotImplementedError(f"onnxruntime did not leave the model's loops within {seconds:g} s") from None
            raise
        finally:
            timer.cancel()

    return run if seconds is None else run_in_time


def _elements(y: Any) -> Any:
    """ONNX gives an Int8 blob as its bytes."""
    return y.data if isinstance(y, Int8Tensor) else y


def difference(y: Any, wanted: Any) -> float:
    """The largest, as a share of the largest element. Infinite if shapes, integers or special numbers differ."""
    y, wanted = map(_elements, (y, wanted))
    if wanted.dtype.kind != "f" or y.shape != wanted.shape:
        return 0.0 if np.array_equal(y, wanted) else np.inf
    finite = np.isfinite(wanted) & np.isfinite(y)
    if not np.array_equal(y[~finite], wanted[~finite], equal_nan=True):
        return np.inf
    numbers = wanted[finite].astype(np.float64)
    gap = float(abs(y[finite] - numbers).max(initial=0))
    return gap and (gap / float(abs(numbers).max()) if numbers.any() else np.inf)


def agree(y: Any, wanted: Any) -> bool:
    return difference(y, wanted) <= TOLERANCE.get(_elements(wanted).itemsize, 0)
