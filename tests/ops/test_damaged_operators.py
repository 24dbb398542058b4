"""An operator with a wrong shape, type or argument either runs, or is refused by one of its rules."""

import os
import random

import numpy as np
import pytest
import recordings
from operator_examples import EXAMPLES

from minifw.ops.schema import REGISTRY
from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import OperatorDef

DRAWS = 400 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 3
VALUES = [
    -(2**62),
    -2,
    -1,
    0,
    1,
    2,
    3,
    5,
    2**62,
    0.0,
    -0.5,
    1e30,
    np.nan,
    "",
    "NHWC",
    [],
    [0],
    [-1, 2],
    [1, 0, 5],
    ["a"],
]
DTYPES = ["f2", "f4", "f8", "i4", "i8", "u1", "u8", "?", "S3"]


def damaged_array(x, rng):
    shape, axis = list(x.shape), rng.randrange(x.ndim + 1)
    shape[axis : axis + rng.choice([0, 1, 1, 9])] = rng.choice([[], [0], [1], [2], [3]])
    with np.errstate(all="ignore"):
        return rng.choice(
            [np.resize(x, shape), np.resize(x, shape), x.astype(rng.choice(DTYPES)), (x * -3.0).astype(x.dtype)]
        )


def damage(op, inputs, rng):
    op, inputs, arguments = (
        OperatorDef.FromString(op.SerializeToString()),
        dict(inputs),
        REGISTRY[op.type].schema.arguments,
    )
    for _ in range(rng.choice([1, 1, 2])):
        fault = rng.random()
        if fault < 0.35 and arguments:
            name = rng.choice([argument.name for argument in op.arg] + list(arguments))
            kept = [argument for argument in op.arg if argument.name != name]
            del op.arg[:]
            op.arg.extend([*kept, make_argument(name, rng.choice(VALUES))])
        elif fault < 0.45:
            ports = rng.choice([op.input, op.output])
            ports[:] = rng.choice([ports[:-1], [*ports, *ports[:1]], [*ports, "extra"]])
            inputs["extra"] = np.ones(2, "f4")
        elif inputs:  # one input, or all that have its shape
            name, state = rng.choice(list(inputs)), rng.random()
            for other in [key for key, x in inputs.items() if x.shape == inputs[name].shape] if fault < 0.7 else [name]:
                if inputs[other].dtype.kind != "S":
                    inputs[other] = damaged_array(inputs[other], random.Random(state))
    return op, inputs


def check(cases):
    rng, faults = random.Random(0), []
    for case in cases:
        for step in recordings.steps(case):
            for op, inputs in (damage(*step, rng) for _ in range(DRAWS)):
                try:
                    recordings.run([op], inputs)
                except RuntimeError as error:
                    if error.__cause__ or "its definition" in str(error):
                        faults.append(f"{error}\n{op.arg}")
    assert not faults, "\n".join(faults[:3])


def test_examples():
    check(EXAMPLES)


@pytest.mark.parametrize("name", recordings.operator_files())
def test_recordings(name):
    check([case for case in recordings.load(name) if "are ignored" not in case.note])
