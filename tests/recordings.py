"""Results recorded from the real Caffe2, and ways to run the same operators on minifw."""

from dataclasses import dataclass

import numpy as np
import pytest
from conftest import SHARED
from google.protobuf import text_format

from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.workspace import Workspace

CASES = SHARED / "caffe2" / "cases"
WAYS = ("once", "created")
"""A one-off run stays on the definitions, and a created net gets compiled kernels."""


@dataclass
class Case:
    name: str
    note: str
    op: OperatorDef
    inputs: dict
    outputs: dict
    grad_ops: list | None
    """None if only the forward pass was recorded."""
    grad_names: dict
    """For each input with a gradient, the blob that holds it, and the blob with its indices or ""."""
    dout: dict
    din: dict
    din_indices: dict


def operator_files():
    """The operators that have recordings, as parameters of a test."""
    names = sorted({path.stem for path in CASES.glob("*.npz")} - {"nets", "invalid"})
    return names or [pytest.param("", marks=pytest.mark.skip(reason=f"needs the reference data in {SHARED}"))]


def load(name):
    """The cases of one file."""
    with np.load(CASES / f"{name}.npz") as file:
        arrays = dict(file)
    return [_case(f"{name} {i}: {note}", str(note), f"{i}/", arrays) for i, note in enumerate(arrays["notes"])]


def _case(name, note, prefix, arrays):
    def under(folder):
        start = f"{prefix}{folder}/"
        return {key.removeprefix(start): array for key, array in arrays.items() if key.startswith(start)}

    def parse(text):
        return text_format.Parse(str(text), OperatorDef())

    grad_ops = arrays.get(f"{prefix}grad_ops")
    return Case(
        name,
        note,
        parse(arrays[f"{prefix}op"]),
        under("in"),
        under("out"),
        None if grad_ops is None else list(map(parse, grad_ops)),
        {x: tuple(blobs) for x, *blobs in arrays.get(f"{prefix}grad_names", np.empty(0)).tolist()},
        *map(under, ("dout", "din", "din_indices")),
    )


def run(ops, inputs, way="once", ws=None, device=None):
    """Feed `inputs` and run `ops`, in one of the `WAYS`. Returns the workspace."""
    ws, net = ws or Workspace(), NetDef(name="net", op=ops, device_option=device)
    for name, array in inputs.items():
        ws.feed(name, array, device)
    if way == "once":
        ws.run(net)
    else:
        net.external_output.extend(dict.fromkeys(name for op in ops for name in op.output))
        ws.create_net(net, overwrite=True).run()
    return ws


def assert_matches(actual, expected, label, tolerance=1e-4):
    """The same shape and type, and the same elements: exactly, unless they are floats."""
    expected = np.asarray(expected)
    expected = expected.astype(object) if expected.dtype.kind == "S" else expected
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=label)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label)
