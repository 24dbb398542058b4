"""What the tests of bytes and of bfloat16 share."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest

from helpers.convolution_reference import Convolution
from helpers.recordings import run
from minifw.backends import operations
from minifw.codegen import dots, target
from minifw.codegen.values import multiply_add
from minifw.tensor_types import FLOAT32, UINT16, UINT32
from minifw.workspace.explaining import explain

_OTHER_PROCESSORS = {
    "avx2 with vnni": ("haswell", "avx2 fma f16c avxvnni"),
    "avx512 without vnni": ("skylake-avx512", "avx2 fma f16c avx512f avx512bw avx512vl avx512dq"),
}
TARGETS = ["host", "avx2", "sse4", *_OTHER_PROCESSORS]
_ZEN4_FEATURES = "avx2 fma f16c avx512f avx512bw avx512vl avx512dq avx512vnni avx512bf16"
ZEN4 = target.Target("x86_64-unknown-linux-gnu", "znver4", frozenset(_ZEN4_FEATURES.split()))


def checked(name):
    if name in _OTHER_PROCESSORS:
        cpu, features = _OTHER_PROCESSORS[name]
        chosen = replace(target.named("avx2", checked=True), cpu=cpu, features=frozenset(features.split()))
    else:
        chosen = target.named(name, checked=True)
    if not target.runs_here(chosen):
        pytest.skip(f"this processor cannot run {name}")
    return target.using(chosen)


def planned(net, precision=None, **inputs):
    ws = run([], inputs)
    ws.create_net(net, precision=precision).run()
    return ws, explain(ws, net.Name())


def random_layer(rng):
    """The reference, and the shapes of x and w."""
    kinds = [(1, rng.choice([1, 3, 5, 16, 70]), rng.choice([1, 7, 24, 80])), (rng.integers(2, 40), 1, 1)]
    kinds.append((rng.integers(2, 4), *rng.choice([1, 2, 6, 17], 2)))
    group, channels, filters = kinds[rng.choice([0, 0, 1, 2])]
    rank = rng.choice([1, 2, 2, 2, 3])
    kernel, strides, dilations = rng.integers(1, 4, (3, rank))
    pads = rng.integers(0, 3, 2 * rank)
    if rng.random() < 0.5:
        kernel[:] = rng.choice([1, 3])
        strides[:] = dilations[:] = 1
        pads[:] = kernel[0] // 2
    sizes = dilations * (kernel - 1) + rng.integers(1, 20 // rank + 4, rank)
    reference = Convolution(strides.tolist(), pads.tolist(), dilations.tolist(), int(group))
    return reference, (rng.integers(1, 3), group * channels, *sizes), (group * filters, channels, *kernel)


def _rounded_by_integers(x):
    bits = x.view(UINT32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(UINT16)


def _dot_by_floats(total, left, right):
    for term in (lambda x: x & 0xFFFF0000, lambda x: x << 16):
        total = multiply_add(*(term(x.view(UINT32)).view(FLOAT32) for x in (left, right)), total)
    return total


@contextmanager
def with_bfloat16():
    """On a processor that lacks its two instructions, others stand in for them."""
    host = replace(target.current(), checked=True)
    if host.has_bfloat16:
        with target.using(host):
            yield
        return
    with (
        target.using(host),
        mock.patch.object(target.Target, "has_bfloat16", True),
        mock.patch.object(dots, "_bfloat16", _dot_by_floats),
        mock.patch.object(dots, "to_bfloat16", _rounded_by_integers),
        mock.patch.dict(operations.FUNCTIONS, to_bfloat16=_rounded_by_integers),
    ):
        yield
