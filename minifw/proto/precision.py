"""A net's precision, which its operators carry among their engines."""

from typing import Literal, get_args

from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.nets import with_nested

Precision = Literal["float32", "bfloat16"]
PRECISIONS = get_args(Precision)
BFLOAT16_ENGINE = "BFLOAT16"


def set_precision(net: NetDef, precision: Precision | None) -> None:
    """For all its operators. None leaves each as it is."""
    if precision is None:
        return
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be {' or '.join(map(repr, PRECISIONS))}; got {precision!r:.80}")
    added = [BFLOAT16_ENGINE] if precision == "bfloat16" else []
    for op in with_nested(net.op):
        others = [engine for engine in op.engine.split(",") if engine.strip() not in ("", BFLOAT16_ENGINE)]
        op.engine = ",".join(others + added)
