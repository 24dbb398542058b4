"""Every operator gives what Caffe2 gave, apart from the deliberate differences, which have tests of their own here."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from helpers import recordings
from helpers.recordings import WAYS, assert_matches, check, retyped, run

from minifw import workspace
from minifw.ops.schema import REGISTRY
from minifw.proto.arguments import argument_value
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.tensors import dtype_of

every_file = pytest.mark.parametrize("name", recordings.operator_files())
every_way = pytest.mark.parametrize("way", WAYS)


def arguments(op):
    return {argument.name: argument_value(argument) for argument in op.arg}


def without(op, *names):
    kept = type(op)()
    kept.CopyFrom(op)
    del kept.arg[:]
    kept.arg.extend(argument for argument in op.arg if argument.name not in names)
    return kept


def first_maximum_gradient(case):
    """MaxPool's gradient when only the first of a window's equal maxima gets it."""
    given, [x], [dy] = arguments(case.op), case.inputs.values(), case.dout.values()
    dx = np.zeros_like(x)
    images, gradients, shares = (np.moveaxis(a, -1, 1) if given.get("order") == b"NHWC" else a for a in (x, dy, dx))
    kernel, stride, pad = given.get("kernel") or max(x.shape), given.get("stride", 1), given.get("pad", 0)
    for n, c, *pixel in np.ndindex(gradients.shape):
        window = (n, c, *(slice(max(i * stride - pad, 0), i * stride - pad + kernel) for i in pixel))
        shares[window][np.unravel_index(images[window].argmax(), images[window].shape)] += gradients[n, c, *pixel]
    return dx


def corrected(case):
    """The case, with minifw's right answer where Caffe2's is wrong."""
    if case.op.type == "MaxPool" and case.note.startswith("ties"):
        return replace(case, din={"X": first_maximum_gradient(case)})
    if "asymmetric pads are ignored" in case.note:  # what Caffe2 computed is the operator without them
        bare = [without(op, "pad_t", "pad_l", "pad_b", "pad_r") for op in (case.op, *(case.grad_ops or ()))]
        return replace(case, op=bare[0], grad_ops=case.grad_ops and bare[1:])
    return case


@cache
def cases(name):
    return list(map(corrected, recordings.load(name)))


@every_way
@every_file
def test_results_and_gradients(name, way):
    for case in cases(name):
        check(case, way)


@every_file
def test_on_a_gpu(name, cuda):
    for case in cases(name):
        check(case, device=cuda)


@pytest.mark.parametrize("name", [name for name in recordings.operator_files() if not REGISTRY[name].traits.runs_alone])
def test_inferred_types(name):
    for case in cases(name):
        with workspace.WorkspaceGuard(workspace.Workspace()):
            for blob, array in case.inputs.items():
                workspace.FeedBlob(blob, array)
            shapes, types = workspace.InferShapesAndTypes([NetDef(op=[case.op])])
        for blob, array in case.outputs.items():
            assert tuple(shapes[blob]) == array.shape, case.name
            assert dtype_of(types[blob]) == (object if array.dtype.kind == "S" else array.dtype), case.name


@every_file
def test_gradient_operators(name):
    def described(ops):
        return [(op.type, op.input, op.output, op.engine, {a.name: a for a in op.arg}) for op in ops]

    for case in cases(name):
        ops, names = recordings.backward(case)
        assert described(ops) == described(case.grad_ops or ()), case.name
        assert names == case.grad_names, case.name


def float_cases(name):
    """Cases whose outputs take their floating-point type from the inputs."""
    fixed_type = name in ("Cast", "GivenTensorFill")
    return [case for case in cases(name) if not fixed_type and any(x.dtype == "f4" for x in case.inputs.values())]


FLOAT_FILES = [name for name in recordings.operator_files() if float_cases(name)]


@pytest.mark.parametrize("name", FLOAT_FILES)
def test_float64(name):
    for case in float_cases(name):
        fields = ["inputs", "dout", "din"] + ["outputs"] * (name != "Accuracy")
        check(replace(case, **{field: retyped(getattr(case, field), "f8") for field in fields}))


# Clip's bounds round too, and a lookup in a float16 table gives float32.
@pytest.mark.parametrize("name", [name for name in FLOAT_FILES if name != "Clip" and "SparseLengths" not in name])
def test_float16(name):
    for case in float_cases(name):
        recordings.check_float16(case)


@pytest.mark.parametrize("index", [4, 9])
def test_im2col_honours_the_pads_that_caffe2_ignores(index):
    case = recordings.load("Im2Col")[index]
    given, [(name, x)], [y] = arguments(case.op), case.inputs.items(), case.op.output
    pads = [(given["pad_t"], given["pad_b"]), (given["pad_l"], given["pad_r"])]
    padded = np.pad(x, [(0, 0), *pads, (0, 0)] if given["order"] == b"NHWC" else [(0, 0), (0, 0), *pads])
    assert padded.size > x.size
    assert_matches(run([case.op], case.inputs).fetch(y), run([corrected(case).op], {name: padded}).fetch(y), case.name)


def softmax_loss(x, labels):
    return -np.log(np.exp(x)[range(len(x)), labels] / np.exp(x).sum(axis=1)).mean()


def correlation(x, w):
    return np.einsum("nchwij,mcij->nmhw", np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3)), w)


ACCEPTED = {
    "float64 input": lambda X: np.where(X > 0, X, 0),
    "an integer where a float is wanted": lambda X: X + X,
    "dilated pooling": lambda X: np.max([X[..., :-2, :-2], X[..., :-2, 2:], X[..., 2:, :-2], X[..., 2:, 2:]], axis=0),
    "no kernel": lambda X, W, b: correlation(X, W) + b[:, None, None],
    "int64 labels": lambda X, T: softmax_loss(X, T),
}
"""What Caffe2 refuses and minifw computes, with the last output's value."""


@every_way
def test_invalid_operators_are_refused(way):
    invalid = recordings.load("invalid")
    assert ACCEPTED.keys() < {case.note for case in invalid}
    for case in invalid:
        if right := ACCEPTED.get(case.note):
            assert_matches(run([case.op], case.inputs, way).fetch(case.op.output[-1]), right(**case.inputs), case.name)
        else:
            with pytest.raises(RuntimeError, match=case.op.type) as refusal:
                run([case.op], case.inputs, way)
            assert refusal.value.__cause__ is None, f"{case.name} failed, but not by a rule"
