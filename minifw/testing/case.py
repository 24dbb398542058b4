"""Operators and their inputs, run in private workspaces on every algorithm that accepts them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minifw.backends.registry import backend_for
from minifw.backends.stage_info import DEFINITION
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from minifw.runtime.graph import Call
from minifw.system.devices import CPU
from minifw.system.locks import cached_property
from minifw.tensor_types import Array
from minifw.workspace import Workspace
from minifw.workspace.explaining import explain

Placements = Mapping[Any, DeviceOption] | None
"""Caffe2's `input_device_options`: where to feed an input, if not where its operator needs it."""


def named_inputs(op: OperatorDef, inputs: Sequence[Any]) -> dict[str, Any]:
    if len(inputs) < len(op.input):
        raise ValueError(f"{op.type} reads {list(op.input)}, but only {len(inputs)} inputs are given")
    return dict(zip(op.input, inputs, strict=False))


def require_shape_rule(op: OperatorDef) -> None:
    """Fail unless `op` has a shape rule. Every run holds an operator that has one to it."""
    if op.type in REGISTRY and REGISTRY[op.type].traits.runs_alone:
        raise AssertionError(f"the outputs of {op.type} are not inferred: they are known only once it has run")


def assert_close(actual: Any, wanted: Any, what: str, rtol: float, atol: float) -> None:
    """Shapes must agree. Numbers may differ by the tolerances, unless both sides are integers."""
    actual, wanted = np.asarray(actual), np.asarray(wanted)
    if actual.shape != wanted.shape and not actual.size == wanted.size == 1:
        raise AssertionError(f"{what} has the shape {actual.shape}, not {wanted.shape}")
    if "f" in (actual.dtype.kind, wanted.dtype.kind):
        np.testing.assert_allclose(actual, wanted.reshape(actual.shape), rtol, atol, err_msg=what)
    else:
        strings = actual.dtype.kind in "OS" and wanted.dtype.kind in "OU"
        wanted = np.vectorize(_encoded, [object])(wanted) if strings else wanted
        np.testing.assert_array_equal(actual, wanted.reshape(actual.shape), err_msg=what)


def _encoded(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


class Case:
    """Copies of `ops`, moved to `device` if one is given. Random operators get a seed, so that runs compare."""

    def __init__(
        self,
        ops: Iterable[OperatorDef],
        inputs: Mapping[str, Any],
        outputs: Iterable[str],
        device: DeviceOption | None = None,
        placements: Placements = None,
    ) -> None:
        self.inputs, self.outputs, self.device = dict(inputs), list(outputs), device
        self.net = NetDef(op=ops, external_output=self.outputs)
        for op in self.net.op:
            seed = op.device_option.random_seed
            if device is not None:
                op.device_option.CopyFrom(device)
            if not op.device_option.HasField("random_seed"):
                op.device_option.random_seed = seed
        self.calls = [Call(op) for op in self.net.op]
        self.placements = {
            name: DeviceOption() if call.device_at(port) == CPU else call.definition.device_option
            for call in reversed(self.calls)
            for name, port in zip(call.inputs, call.op.input_ports, strict=True)
        } | {str(name): option for name, option in (placements or {}).items()}

    def on_engine(self, engine: str | None) -> NetDef:
        """The net with every operator on `engine`, or as it was written."""
        net = NetDef()
        net.CopyFrom(self.net)
        for op in net.op:
            op.engine = engine or op.engine
        return net

    def feed(self, ws: Workspace, inputs: Mapping[str, Any]) -> Workspace:
        for name, value in inputs.items():
            ws.feed(name, value, self.placements.get(name))
        return ws

    def run(self, engine: str | None = None) -> list[Array]:
        ws = self.feed(Workspace(), self.inputs)
        ws.run(self.on_engine(engine))
        return [ws.fetch(name) for name in self.outputs]

    def algorithms(self, engine: str | None = None) -> set[str]:
        """What `run` would use."""
        return {stage.algorithm for stage in explain(self.feed(Workspace(), self.inputs), self.on_engine(engine))}

    @cached_property
    def _ways(self) -> dict[str, str | None]:
        """The engines to run on, by the algorithms that they lead to. An operator that names one keeps to it."""
        known = {DEFINITION}.union(*(backend_for(call.device).algorithms for call in self.calls))
        named = known.intersection(engine for call in self.calls for engine in call.engines)
        ways: dict[str, str | None] = {", ".join(sorted(self.algorithms())): None}
        for engine in sorted(named or known):
            if engine in (used := self.algorithms(engine)):
                ways.setdefault(", ".join(sorted(used)), engine)
        return ways

    def runs(self) -> Iterator[tuple[str, list[Array]]]:
        """The outputs as the operators were written, and from each other algorithm, with words for which it is."""
        for algorithms, engine in self._ways.items():
            yield f"by {algorithms} on {self.calls[0].device}", self.run(engine)
