"""Tests that remember an example, so that a change in an operator's results is noticed even if its reference follows.

With `MINIFW_RECORD=1`, or `-G` under `testWithArgs`, each test records the largest example that passes its reference
checks. Every later run starts by replaying it.
"""

import argparse
import inspect
import os
import sys
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from hypothesis import given

from minifw.ops import OperatorError
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from minifw.runtime.transfer import to_array
from minifw.tensor_types import Array
from minifw.testing.gradient_checker import getGradientForOp
from minifw.testing.hypothesis_test_util import HypothesisTestCase, cpu_do, device_options, runOpOnInput

__all__ = ["SerializedTestCase", "given", "testWithArgs"]

RECORD = "MINIFW_RECORD"


def _gradient_text(op: OperatorDef) -> str:
    try:
        return text_format.MessageToString(NetDef(op=getGradientForOp(op)[0]))
    except OperatorError:
        return ""


def _storable(name: str, values: Sequence[Any]) -> dict[str, Array]:
    arrays = (to_array(name, value) for value in values)
    return {f"{name}/{i}": array.astype(bytes) if array.dtype == object else array for i, array in enumerate(arrays)}


class SerializedTestCase(HypothesisTestCase):
    _largest = -1

    def get_output_dir(self) -> str:
        """Where the examples are kept: `data/operator_test` beside the test's file."""
        return str(Path(inspect.getfile(type(self))).parent / "data" / "operator_test")

    def get_output_filename(self) -> str:
        return f"{Path(inspect.getfile(type(self))).stem}.{type(self).__name__}.{self._testMethodName}.npz"

    def _path(self) -> Path:
        return Path(self.get_output_dir(), self.get_output_filename())

    def setUp(self) -> None:
        super().setUp()
        self._recording = os.environ.get(RECORD) == "1"
        if not self._recording and self._path().exists():
            self._replay()

    def _replay(self) -> None:
        with np.load(self._path()) as file:
            example = dict(file)
        op = text_format.Parse(str(example["op"]), OperatorDef())
        inputs = [example[f"in/{i}"] for i in range(len(op.input))]
        outputs = [example[f"out/{i}"] for i in example["checked"]]
        threshold, atol = example["tolerances"]
        device = device_options[-1] if op.device_option.device_type else cpu_do
        try:
            super().assertReferenceChecks(
                device,
                op,
                inputs,
                lambda *_: outputs,
                None,
                threshold,
                atol=atol,
                outputs_to_check=[*example["checked"]],
            )
            self.assertEqual(_gradient_text(op), str(example["gradient"]), "the gradient operators have changed")
        except AssertionError as change:
            change.add_note(f"This is the example in {self._path()}. If the change is meant, run with {RECORD}=1.")
            raise

    def assertReferenceChecks(
        self, device_option: DeviceOption, op: OperatorDef, inputs: Sequence[Any], *args: Any, **kwargs: Any
    ) -> list[Array]:
        check = super().assertReferenceChecks
        results = check(device_option, op, inputs, *args, **kwargs)
        if self._recording and not REGISTRY[op.type].traits.runs_alone and sum(map(np.size, inputs)) > self._largest:
            self._largest = sum(map(np.size, inputs))
            call = inspect.signature(check).bind(device_option, op, inputs, *args, **kwargs)
            call.apply_defaults()
            self._record(**call.arguments)
        return results

    def _record(
        self, device_option: DeviceOption, op: OperatorDef, inputs: Sequence[Any], threshold: float, **given: Any
    ) -> None:
        placed = OperatorDef(device_option=device_option)
        placed.MergeFrom(op)
        self._path().parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(
            self._path(),
            op=text_format.MessageToString(placed),
            gradient=_gradient_text(placed),
            checked=given["outputs_to_check"] or range(len(op.output)),
            tolerances=[threshold, threshold if given["atol"] is None else given["atol"]],
            **_storable("in", inputs),
            **_storable("out", runOpOnInput(device_option, op, inputs, given["input_device_options"])),
        )


def testWithArgs() -> None:
    """`unittest.main`, with Caffe2's flag for recording."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-G", "--generate-serialized", action="store_true")
    flags, rest = parser.parse_known_args()
    if flags.generate_serialized:
        os.environ[RECORD] = "1"
    unittest.main(argv=[sys.argv[0], *rest])
