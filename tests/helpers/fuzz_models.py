"""Small models of each kind, from which damaged files and slightly different ones are made.

Each is a function from a `Random` to the model and its inputs by name.
"""

from functools import partial
from inspect import getmodule
from pathlib import Path

import numpy as np

from helpers.damaged_operators import random_array
from helpers.programs.as_nets import as_net
from helpers.programs.statements import constants, random_floats, random_program
from helpers.whole_nets import detection, models
from minifw import model_helper, rnn_cell
from minifw.io.mobile_exporter import assemble
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.nets import free_blobs, written_blobs

SERVABLE = [
    kind for kind in models.KINDS if not (REGISTRY[kind].traits.effect or kind in models.GPU_ONLY or "Python" in kind)
]


def _two_nets(rng, net, arrays):
    """Each array is an input or a weight."""
    inputs = {name: x for name, x in arrays.items() if name in free_blobs(net.op) and rng.random() < 0.4}
    weights = {name: arrays[name] for name in free_blobs(net.op) if name not in inputs}
    return *assemble(net, weights, dict.fromkeys(inputs)), inputs


def random_net(rng, kinds=SERVABLE):
    """One of the random nets, with the operator of one of these kinds, and the arrays that it reads."""
    while True:
        seed = rng.randrange(1000) * len(models.KINDS) + models.KINDS.index(rng.choice(kinds))
        if models.place_of(seed) != "gpu" and not models.beginning_of(seed):
            b = models.build(seed, ".")
            ops = b.net.Proto().op
            if written_blobs(ops) and not any(REGISTRY[op.type].traits.effect for op in ops):
                return NetDef(name="net", op=ops, external_output=written_blobs(ops)[-3:]), b.feeds


def _of_operators(kinds, rng):
    return _two_nets(rng, *random_net(rng, kinds))


def _control(rng):
    return _two_nets(rng, as_net(rng, random_program(rng)), random_floats(rng, "f4") | constants("f4"))


def _cells(rng):
    model = model_helper.ModelHelper("cells")
    every, *_ = rnn_cell.LSTM(model, "x", "lengths", None, dim_in=3, dim_out=[2], scope="lstm")
    net = model.net.Proto()
    net.external_output[:] = [str(every)]
    return model.param_init_net.Proto(), net, {"x": random_array(rng, (4, 2, 3)), "lengths": np.int32([4, 2])}


_DETECTING = [kind for kind in SERVABLE if getmodule(models.FAMILIES[kind]) is detection]
NETS = {
    "any": partial(_of_operators, SERVABLE),
    "int8": partial(_of_operators, [kind for kind in SERVABLE if kind.startswith("Int8")]),
    "detection": partial(_of_operators, _DETECTING),
    "control": _control,
    "recurrent": _cells,
}
"""Each gives an init net, a predict net and the inputs."""

_GRAPHS = {
    "attention": (
        {"x": (1, 4, 8), "w": (8, 24), "gain": (8,), "cos": (4, 2), "sin": (4, 2), "mask": (4, 4)},
        """int64[1, 4] places = {0, 1, 2, 3}, int64[4] heads = {0, 0, 2, -1}""",
        """n = LayerNormalization(x, gain)  p = MatMul(n, w)  q, k, v = Split<axis = -1, num_outputs = 3>(p)
        r = RotaryEmbedding<num_heads = 2>(q, cos, sin, places)
        a = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(r, k, v)
        h = Reshape(a, heads)  t = Transpose<perm = [0, 2, 1, 3]>(h)  s = Einsum<equation = "bhqd,bhkd->bhqk">(t, t)
        m = Add(s, mask)  e = Softmax(m)  o = MatMul(e, t)  y = Gelu(o)""",
    ),
    "recurrent": (
        {"x": (3, 2, 2), "w": (2, 8, 2), "r": (2, 8, 2), "b": (2, 16), "u": (1, 6, 2), "v": (1, 2, 2)},
        """int32[2] lengths = {3, 2}, int64[1] one = {1}""",
        """all, h, c = LSTM<hidden_size = 2, direction = "bidirectional">(x, w, r, b, lengths)
        s = ReduceSum<keepdims = 0>(all, one)  g = GRU<hidden_size = 2, linear_before_reset = 1>(s, u, u)
        t = Squeeze(g, one)  y = RNN<hidden_size = 2, activations = ["Relu"], clip = 3.0>(t, v, v)""",
    ),
    "quantised": (
        {"x": (1, 2, 4, 4), "w": (2, 2, 3, 3), "v": (32, 3)},
        """float s = {0.05}, uint8 z = {120}, float[2] scales = {0.02, 0.03}, int8[2] zeros = {0, 0}, int8 z8 = {0},
        int8[2, 2, 1, 1] mix = {1, -2, 3, 90}""",
        """xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)
        wq = QuantizeLinear<axis = 0>(w, scales, zeros)  wd = DequantizeLinear<axis = 0>(wq, scales, zeros)
        c = Conv<pads = [1, 1, 1, 1]>(xd, wd)  r = Relu(c)  rq = QuantizeLinear(r, s, z)
        l = QLinearConv(rq, s, z, mix, scales, zeros, s, z)  ld = DequantizeLinear(l, s, z)  f = Flatten(ld)
        fq, fs, fz = DynamicQuantizeLinear(f)  vq = QuantizeLinear(v, s, z8)  i = MatMulInteger(fq, vq, fz)
        g = Cast<to = 1>(i)  y = Mul(g, fs)""",
    ),
    "detection": (
        {"x": (1, 2, 4, 4), "w": (1, 2, 1, 1)},
        """float[1, 4, 4] boxes = {0, 0, 2, 2, 0, 0, 2, 3, 3, 3, 6, 7, 1, 4, 3, 7}, float[4] twice = {1, 1, 2, 2},
        int64[3] flat = {1, 1, -1}, int64[1] k = {4}, float[1] overlap = {0.5}, int64 last = {2}, int64 first = {0}""",
        """big = Resize<mode = "linear">(x, "", twice)  c = Conv(big, w)  e = Sigmoid(c)  f = Reshape(e, flat)
        scores, places = TopK(f, k)  kept = NonMaxSuppression(boxes, scores, k, overlap)
        numbers = Gather<axis = 1>(kept, last)  images = Gather<axis = 1>(kept, first)  all = Gather(boxes, first)
        regions = Gather(all, numbers)
        y = RoiAlign<output_height = 2, output_width = 2, sampling_ratio = 2>(big, regions, images)""",
    ),
}
"""The shapes of the input x and of the weights, the constants, and the nodes."""


def _from_text(shapes, constants, nodes, rng):
    import onnx.parser

    arrays = {name: random_array(rng, shape) for name, shape in shapes.items()}
    x = arrays.pop("x")
    ports = f"(float{list(x.shape)} x) => (float[] y)"
    model = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": 23]> g {ports} <{constants}> {{ {nodes} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model, {"x": x}


def _onnx_control(rng):
    """With functions."""
    from helpers.programs.as_onnx import as_onnx

    floats = random_floats(rng, "f4")
    return as_onnx(rng, random_program(rng), floats), floats | constants("f4")


ONNX = {name: partial(_from_text, *graph) for name, graph in _GRAPHS.items()} | {"control": _onnx_control}


def saved_with_weights_apart(model):
    """The paths of the two files. Afterwards the model only says where its weights are."""
    import onnx

    (weights := Path("weights")).unlink(missing_ok=True)
    onnx.save(model, path := Path("model.onnx"), save_as_external_data=True, location=weights.name, size_threshold=0)
    weights.touch()
    return path, weights
