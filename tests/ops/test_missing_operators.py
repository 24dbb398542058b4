"""An operator of Caffe2's that minifw lacks is unsupported, and any other unknown name may be a misspelling."""

import pytest

from minifw import core, workspace
from minifw.ops import OperatorError
from minifw.proto.caffe2_pb2 import NetDef


def net_of(*kinds):
    return NetDef(op=[core.CreateOperator(kind, "x", f"y{i}") for i, kind in enumerate(kinds)], external_input=["x"])


WAYS = {
    "method": lambda kind: getattr(core.Net("net"), kind),
    "reference": lambda kind: getattr(core.Net("net").Relu("x"), kind),
    "operator": lambda kind: workspace.Workspace().run(core.CreateOperator(kind, "x", "y")),
    "several": lambda kind: workspace.Workspace().create_net(net_of(kind, "Int8Tanh")),
    "gradient": lambda kind: core.Net(net_of(kind)).AddGradientOperators(["y0"]),
    "model": lambda kind: workspace.Predictor(NetDef(), net_of(kind)),
}


@pytest.mark.parametrize("way", WAYS)
def test_caffe2s_operator_is_unsupported(way):
    with pytest.raises((AttributeError, OperatorError), match="not supported") as raised:
        WAYS[way]("Int8Mul")
    assert "'Int8Mul'" in str(raised.value)
    assert "did you mean" not in str(raised.value)


@pytest.mark.parametrize("way", WAYS)
def test_a_misspelling_gets_a_suggestion(way):
    with pytest.raises((AttributeError, OperatorError), match=r"'Sigmod' \(did you mean 'Sigmoid'\?\)"):
        WAYS[way]("Sigmod")
