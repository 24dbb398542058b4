"""The mathematical operators say which rule a wrong use breaks."""

import numpy as np
import pytest
from helpers.recordings import WAYS, run

from minifw.core import CreateOperator


def ones(*shape):
    return np.ones(shape, "f4")


HEADS = ones(1, 2, 3, 4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        *((kind, [ones(2), ones(1)], {}, "one shape") for kind in ("Sum", "Mean", "Max", "Min")),
        ("Where", [[True], ones(2), ones(2)], {}, r"condition must have the shape \(2,\)"),
        ("Sum", [ones(2), ones(3)], {"broadcast": 1}, r"\(2,\) and \(3,\) do not broadcast"),
        ("Mod", [np.int8([1])], {"divisor": 300}, "divisor=300 does not fit int8"),
        ("Mod", [[1]], {"divisor": 0}, "divisor must not be 0"),
        ("BitwiseAnd", [ones(1), ones(1)], {}, "one integer or boolean type"),
        ("Clip", [[1]], {"min": 0.5}, "min must be a whole number"),
        ("Clip", [ones(2), ones(2)], {}, "min must have one element"),
        ("Clip", [ones(2), ones()], {"min": 0}, "not both"),
        ("ReduceProd", [ones(2), [1]], {}, "axes=1 is out of range"),
        ("ReduceSum", [ones(2), [0]], {"axes": [0]}, "not both"),
        ("CumSum", [ones(2), [0, 0]], {}, "axis must have one element"),
        ("Trilu", [ones(2)], {}, "at least 2 dimensions"),
        ("OneHot", [[3], [3]], {}, "indices must be from 0 to 2; got 3"),
        ("OneHot", [[0], [-1]], {}, "depth must be a size"),
        ("Einsum", [ones(2)], {"equation": "i.->i"}, "each term must be letters"),
        ("Einsum", [ones(2)], {"equation": "i,i"}, "2 terms, but there are 1 factors"),
        ("Einsum", [ones(2)], {"equation": "i->j"}, "the result's 'j'"),
        ("Einsum", [ones(2)], {"equation": "ij"}, r"'ij' does not fit the shape \(2,\)"),
        ("Einsum", [ones(2, 1)], {"equation": "ii"}, "a diagonal needs equal sizes"),
        ("Einsum", [ones(2), ones(3)], {"equation": "i,i"}, "'i' stands for both 2 and 3"),
        ("RMSNorm", [ones(2, 3), ones(2)], {}, "gamma must broadcast"),
        ("RotaryEmbedding", [HEADS, ones(5, 2), ones(5, 2), [[0, 1, 5]]], {}, "position_ids must be from 0 to 4"),
        ("RotaryEmbedding", [HEADS, ones(1, 3, 4), ones(1, 3, 4)], {}, "the last of 2"),
        ("Attention", [ones(1, 3, 8)] * 3, {}, "q_num_heads must divide its 8 features"),
        ("Attention", [ones(1, 3, 3, 4), HEADS, HEADS], {}, "2 heads of K must divide the 3 heads of Q"),
        ("Attention", [HEADS, HEADS, HEADS, [True, True]], {}, "mask must broadcast"),
        ("Attention", [HEADS] * 4, {"given": ["past_key"]}, "both of past_key and past_value"),
        ("Bernoulli", [ones(1) * 2], {}, "P must be from 0 to 1"),
        ("Multinomial", [ones(1, 2) * -np.inf], {}, "must be finite"),
        ("Dropout", [ones(2), ones()], {"is_test": 0}, "below 1; got 1"),
    ],
)
def test_refusals(kind, inputs, arguments, message, way):
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
    with pytest.raises(RuntimeError, match=message):
        run([CreateOperator(kind, list(feeds), "y", **arguments)], feeds, way)
