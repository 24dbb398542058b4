"""Operators without recordings agree with plain references, in every floating-point type."""

from dataclasses import replace

import pytest
from helpers import everyday_examples, math_examples, shape_examples, vision_examples  # noqa: F401, they add to EXAMPLES
from helpers.operator_examples import EXAMPLES
from helpers.quantized_examples import ONLY_FLOAT32
from helpers.recordings import WAYS, check, check_float16, retyped
from helpers.sampling import sample

every_example = pytest.mark.parametrize("case", EXAMPLES, ids=lambda case: case.name)


def in_float32(case):
    fields = ("inputs", "outputs", "dout", "din")
    return replace(case, **{field: retyped(getattr(case, field), "f4", "f8") for field in fields})


@every_example
def test_float64(case):
    check(replace(case, dout={}, din={}), tolerance=1e-11)
    check(case, tolerance=1e-7)  # what central differences allow


@pytest.mark.parametrize("way", WAYS)
@every_example
def test_float32(case, way):
    check(in_float32(case), way, tolerance=1e-5)


@pytest.mark.parametrize(
    "case", [case for case in EXAMPLES if case.op.type not in ONLY_FLOAT32], ids=lambda case: case.name
)
def test_float16(case):
    check_float16(in_float32(case))


ON_A_GPU = [in_float32(case) for case in EXAMPLES if case.op.type != "CopyFromCPUInput"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("share", range(4))
def test_on_a_gpu(share, way, cuda, emulated):
    for case in sample(ON_A_GPU[share::4], 12 if emulated and way == "created" else 1):
        check(case, way, cuda, tolerance=1e-5)
