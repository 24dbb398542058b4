"""Only a declared refusal keeps a built-in operator on its definition, and the tests notice even that."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.fallbacks import UnnamedFallback

from minifw import core, workspace
from minifw.compiler.trace.tape import Untraceable
from minifw.ops import Operator
from minifw.ops.errors import OperatorError
from minifw.ops.schema import REGISTRY
from minifw.refusals import Refusal

X = np.float32([-1, 2])


class UsersNegative(Operator, abstract=True, inputs="X", outputs="Y"):
    def infer(self, x):
        return [x]


def break_tracing(monkeypatch, operator, problem):
    def forward(self, ctx, x):
        if not hasattr(ctx.xp, "argsort"):
            raise problem
        return [-x]

    monkeypatch.setattr(operator, "forward", forward)
    monkeypatch.setitem(REGISTRY, "Negative", operator)


def negate(device=None):
    net = core.Net("net")
    net.Negative("x", "y", device_option=device)
    workspace.FeedBlob("x", X, device)
    workspace.CreateNet(net)
    workspace.RunNet(net)
    assert workspace.FetchBlob("y").tolist() == [1, -2]
    return [(stage.algorithm, stage.detail) for stage in workspace.Explain(net)]


@pytest.mark.parametrize(("problem", "message"), [(KeyError("slip"), "KeyError: 'slip'"), (Refusal("no"), "no")])
def test_any_other_exception_is_the_operators_error(ws, monkeypatch, problem, message):
    break_tracing(monkeypatch, REGISTRY["Negative"], problem)
    with pytest.raises(OperatorError, match=rf"^Negative\(x\) -> y: {message}\n"):
        negate()


def test_a_users_operator_falls_back_on_anything(ws, monkeypatch):
    break_tracing(monkeypatch, UsersNegative, TypeError("slip"))
    assert negate() == [("NUMPY", "slip")]


@pytest.mark.falls_back("some purpose")
def test_a_declared_refusal_falls_back(ws, monkeypatch):
    break_tracing(monkeypatch, REGISTRY["Negative"], Untraceable("some purpose"))
    assert negate() == [("NUMPY", "Negative has no compiled kernel for some purpose")]


def test_a_fallback_that_is_not_named_fails_the_test(ws, monkeypatch):
    break_tracing(monkeypatch, REGISTRY["Negative"], Untraceable("some purpose"))
    with pytest.raises(UnnamedFallback, match=r"Negative on float32 .* some purpose"):
        negate()


def test_so_does_one_on_a_gpu(ws, cuda, monkeypatch):
    negative = REGISTRY["Negative"]
    monkeypatch.setattr(negative, "traits", replace(negative.traits, host="Y"))
    with pytest.raises(UnnamedFallback, match="did not trace it"):
        negate(cuda)
