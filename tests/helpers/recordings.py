"""Results recorded from the real Caffe2, and ways to run the same operators on minifw."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf import text_format

from minifw.core import GradientRegistry
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.workspace import Int8Tensor, Workspace

CASES = Path(__file__).parents[1] / "caffe2_recordings" / "cases"
FILES = CASES.with_name("files")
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
    """The operators that have recordings. A missing folder is an error, where `glob` would find nothing."""
    mixed = {"nets", "invalid", "layers", "control", "int8"}
    return sorted({path.stem for path in CASES.iterdir() if path.suffix == ".npz"} - mixed)


def load(name):
    """The cases of one file."""
    with np.load(CASES / f"{name}.npz") as file:
        arrays = dict(file)
    return [_case(f"{name} {i}: {note}", str(note), f"{i}/", arrays) for i, note in enumerate(arrays["notes"])]


def load_int8():
    """The cases of the Int8 family, with an `Int8Tensor` for each Int8 blob."""
    with np.load(CASES / "int8.npz") as file:
        arrays = dict(file)
    cases = load("int8")
    for i, case in enumerate(cases):
        for name, (scale, zero_point) in _under(arrays, f"{i}/quantization/").items():
            blobs = case.inputs if name in case.inputs else case.outputs
            blobs[name] = Int8Tensor(blobs[name], float(scale), int(zero_point))
    return cases


def _under(arrays, start):
    return {key.removeprefix(start): array for key, array in arrays.items() if key.startswith(start)}


def _case(name, note, prefix, arrays):
    def under(folder):
        return _under(arrays, f"{prefix}{folder}/")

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


def retyped(arrays, dtype, old="f4"):
    """The arrays of the type `old` in another type."""
    return {name: array.astype(dtype) if array.dtype == old else array for name, array in arrays.items()}


def backward(case):
    """minifw's gradient operators for a case, and where they leave each gradient, in the form of `grad_names`."""
    if not case.dout:
        return [], {}
    given = [f"{y}_grad" if y in case.dout else None for y in case.op.output]
    ops, gradients = GradientRegistry.GetGradientForOp(case.op, given)
    pairs = zip(case.op.input, gradients, strict=True)
    return ops, {x: (dx, "") if isinstance(dx, str) else (dx.values, dx.indices) for x, dx in pairs if dx}


def feeds(case):
    return case.inputs | {f"{y}_grad": dy for y, dy in case.dout.items()}


def check(case, way="once", device=None, tolerance=1e-4):
    """Run a case's operator and its generated gradient as one net, and compare all that the case states."""
    ops, names = backward(case)
    assert names.keys() == case.din.keys(), case.name
    ws = run([case.op, *ops], feeds(case), way, device=device)
    expected = case.outputs | {names[x][0]: dx for x, dx in case.din.items()}
    expected |= {names[x][1]: indices for x, indices in case.din_indices.items()}
    for name, array in expected.items():
        assert_matches(ws.fetch(name), array, f"{case.name}: {name}", tolerance)


def steps(case):
    """The forward and gradient operators of a case one by one, each with the inputs that it gets."""
    ws = run([], feeds(case))
    for op in [case.op, *backward(case)[0]]:
        yield op, {name: ws.fetch(name) for name in op.input}
        ws.run(op)


def check_float16(case, way="once"):
    """Each operator's float16 results are its float64 results from the same inputs, rounded once."""
    for op, inputs in steps(case):
        with np.errstate(over="ignore"):
            halves = retyped(inputs, "f2")
            narrow, wide = run([op], halves, way), run([op], retyped(halves, "f8", "f2"))
            for name in op.output:
                exact = retyped({name: wide.fetch(name)}, "f2", "f8")[name]
                assert_matches(narrow.fetch(name), exact, f"{case.name}: {op.type} {name}", 2.0**-10)


@dataclass
class NetCase:
    """One of `layers.npz` or `control.npz`."""

    note: str
    net: NetDef
    inputs: dict
    outputs: dict
    grad_ops: list
    grad_names: dict
    dout: dict
    """Each is fed as `<blob>_seed`."""
    din: dict


def load_nets(name):
    with np.load(CASES / f"{name}.npz") as file:
        arrays = dict(file)
    return [_net_case(str(note), _under(arrays, f"{i}/")) for i, note in enumerate(arrays["notes"])]


def _net_case(note, arrays):
    return NetCase(
        note,
        text_format.Parse(str(arrays["net"]), NetDef()),
        _under(arrays, "in/"),
        {name: arrays[f"out/{name}"] for name in arrays["outputs"].tolist()},
        [text_format.Parse(str(text), OperatorDef()) for text in arrays.get("grad_ops", ())],
        dict(arrays.get("grad_names", np.empty(0)).tolist()),
        _under(arrays, "dout/"),
        _under(arrays, "din/"),
    )


def check_net(case, net, way, device=None):
    """Differentiate a `Net`, run it, and compare all that the case states."""
    gradients = net.AddGradientOperators({y: f"{y}_seed" for y in case.dout})
    check_ops(case, net.Proto().op, gradients, way, device)


def check_ops(case, ops, gradients, way, device=None):
    ws = run(ops, case.inputs | {f"{y}_seed": dy for y, dy in case.dout.items()}, way, device=device)
    for name, array in (case.outputs | {gradients[x]: dx for x, dx in case.din.items()}).items():
        assert_matches(ws.fetch(name), array, f"{case.note}: {name}")
