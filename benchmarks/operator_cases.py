"""Each operator at a size, with the PyTorch function that does the same. Views are copied, as a blob is."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onednn
import torch
from torch.nn import functional as F
from torch.optim import adagrad, adam, rmsprop, sgd


class Case(NamedTuple):
    kind: str
    inputs: list
    peer: Callable
    arguments: dict = {}  # noqa: RUF012
    outputs: int | list = 1
    """How many, or for an update the inputs that it overwrites."""
    note: str = ""
    compared: bool = True
    on_onednn: Callable | None = None
    """Another way for PyTorch, of which the faster counts."""


def cases(large):
    rng = np.random.default_rng(0)
    n, c, size, rows, width = (16, 64, 56, 2048, 1000) if large else (2, 8, 8, 4, 10)

    def normal(*shape):
        return rng.standard_normal(shape, "f")

    image, matrix = (n, c, size, size), (rows, width)
    x, y, m, vector, one = normal(*image), normal(*image), normal(*matrix), normal(c), np.float32([0.01])
    positive, labels, flags = abs(x) + 0.5, rng.integers(width, size=rows), [x > 0, y > 0]
    yield from _elementwise(x, y, positive, flags, vector, one)
    yield from _windows(x, normal)
    yield from _shapes(x, y, m)

    def spread(v):
        return v[:, None, None]

    scaled, statistics = [x, vector, normal(c)], [normal(c), abs(normal(c)) + 1]
    yield Case(
        "SpatialBN",
        scaled + statistics,
        lambda x, g, b, *s: F.batch_norm(x, *(a.detach() for a in s), g, b),
        {"is_test": 1},
    )
    yield Case(
        "SpatialBN",
        scaled + statistics,
        lambda x, g, b, *s: F.batch_norm(x, *(a.detach() for a in s), g, b, True),
        {"is_test": 0},
        ["", 3, 4, "", ""],
        "training",
    )
    yield Case("GroupNorm", scaled, lambda x, g, b: F.group_norm(x, 4, g, b), {"group": 4}, 3)
    yield Case("InstanceNorm", scaled, lambda x, g, b: F.instance_norm(x, weight=g, bias=b))
    yield Case("AffineChannel", scaled, lambda x, g, b: x * spread(g) + spread(b), {"is_learnable": 1})
    yield Case("LayerNorm", [m], lambda x: F.layer_norm(x, [width]), outputs=3)
    yield Case("LRN", [x], lambda x: F.local_response_norm(x, 5, 0.1), {"size": 5, "alpha": 0.1, "beta": 0.75})
    yield Case("Softmax", [m], lambda x: x.softmax(1))
    yield Case("LogSoftmax", [m], lambda x: x.log_softmax(1))
    yield Case("SoftmaxWithLoss", [m, labels], F.cross_entropy, outputs=2)
    yield Case("LabelCrossEntropy", [abs(m), labels], lambda p, t: -p.gather(1, t[:, None])[:, 0].log())
    yield Case("Accuracy", [m, labels], lambda x, t: (x.argmax(1) == t).float().mean())
    yield Case(
        "SigmoidCrossEntropyWithLogits",
        [m, abs(m) % 1],
        lambda x, t: F.binary_cross_entropy_with_logits(x, t.detach(), reduction="none").mean(1),
    )
    yield Case("SquaredL2Distance", [m, normal(*matrix)], lambda a, b: (a - b).square().sum(1) / 2)
    yield Case("Dropout", [x], F.dropout, {"is_test": 0}, 2, compared=False)

    for kind, peer in {
        "AveragedLoss": torch.mean,
        "SumElements": torch.sum,
        "SumSqrElements": lambda x: x.square().sum(),
    }.items():
        yield Case(kind, [positive], peer)
    for name, peer in {"Sum": torch.sum, "Mean": torch.mean, "Max": torch.amax, "Min": torch.amin}.items():
        yield Case(f"Reduce{name}", [x], lambda x, f=peer: f(x, 1, keepdim=True), {"axes": [1]})
    for name, peer in {"Sum": torch.sum, "Mean": torch.mean}.items():
        yield Case(f"ReduceFront{name}", [m], lambda x, f=peer: f(x, 0))
        yield Case(f"ReduceBack{name}", [m], lambda x, f=peer: f(x, 1))
    yield Case("ArgMax", [m], lambda x: x.argmax(1, keepdim=True))
    yield Case("ArgMin", [m], lambda x: x.argmin(1, keepdim=True))

    square, bias = normal(width, width), normal(width)
    for count in (1, 16, 256, 4096) if large else (1,):
        packed = onednn.packed_linear(torch.from_numpy(square), count)
        yield Case("FC", [normal(count, width), square, bias], F.linear, note=f"{count} rows", on_onednn=packed)
    yield Case("FCTransposed", [m, square, bias], lambda x, w, b: torch.addmm(b, x, w), on_onednn=onednn.mm)
    yield Case("MatMul", [m, square], torch.mm, on_onednn=onednn.mm)
    yield Case("BatchMatMul", [normal(n, 4 * c, 2 * c), normal(n, 2 * c, 4 * c)], torch.bmm, on_onednn=onednn.bmm)

    table, indices = normal(8 * rows, 4 * c), rng.permutation(8 * rows)[:rows]
    picked, step = table[indices], np.int64([0])
    yield Case("Gather", [table, indices], lambda t, i: t.index_select(0, i), {"dense_gradient": 1})
    yield Case("BatchGather", [m, labels[: width // 2]], lambda t, i: t.index_select(1, i))
    yield Case("SparseToDense", [indices, picked, table], lambda i, v, t: torch.zeros_like(t).index_add_(0, i, v))
    yield Case(
        "ScatterWeightedSum",
        [table, one * 100, indices, picked, one],
        lambda t, _, i, v, __: t.index_add_(0, i, v, alpha=0.01),
        outputs=[0],
    )
    yield from _updates(x, y, positive, one, step, table, indices)

    for kind, peer in {
        "ConstantFill": torch.ones,
        "UniformFill": torch.rand,
        "XavierFill": torch.rand,
        "GaussianFill": torch.randn,
        "MSRAFill": torch.randn,
    }.items():
        yield Case(kind, [], lambda f=peer: f(image), {"shape": image}, compared=False)
    yield Case("UniformIntFill", [], lambda: torch.randint(10, image), {"shape": image, "max": 9}, compared=False)


def _elementwise(x, y, positive, flags, vector, one):
    unary = {"Abs": torch.abs, "Elu": F.elu, "Erf": torch.erf, "Exp": torch.exp, "Gelu": F.gelu, "Negative": torch.neg}
    unary |= {"LeakyRelu": F.leaky_relu, "Relu": F.relu, "Selu": F.selu, "Sigmoid": torch.sigmoid, "Sign": torch.sign}
    unary |= {
        "Softplus": F.softplus,
        "Sqr": torch.square,
        "Swish": F.silu,
        "Tanh": torch.tanh,
        "FloatToHalf": torch.Tensor.half,
    }
    yield from (Case(kind, [x], peer) for kind, peer in unary.items())
    yield from (Case(kind, [positive], peer) for kind, peer in {"Log": torch.log, "Sqrt": torch.sqrt}.items())
    yield Case("HardSigmoid", [x], F.hardsigmoid, {"alpha": 1 / 6})
    yield Case("Clip", [x], F.hardtanh, {"min": -1.0, "max": 1.0})
    yield Case("Scale", [x], lambda x: x * 3, {"scale": 3.0})
    yield Case("Pow", [positive], lambda x: x**1.7, {"exponent": 1.7})
    yield Case("Pow", [positive, y], torch.pow, note="tensor exponent")
    yield Case("Cast", [x], torch.Tensor.int, {"to": 2})
    yield Case("HalfToFloat", [x.astype("e")], torch.Tensor.float)
    yield Case("PRelu", [x, vector], F.prelu)
    binary = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": torch.div, "Sum": torch.add}
    binary |= {"Max": torch.maximum, "Min": torch.minimum, "Mean": lambda a, b: (a + b) / 2}
    binary |= {kind: getattr(torch, kind.lower()) for kind in ("EQ", "NE", "LT", "LE", "GT", "GE")}
    yield from (Case(kind, [x, positive], peer) for kind, peer in binary.items())
    yield Case("Mul", [x, vector[:, None, None]], torch.mul, note="broadcast")
    yield from (Case(kind, flags, getattr(torch, f"logical_{kind.lower()}")) for kind in ("And", "Or", "Xor"))
    yield Case("Not", flags[:1], torch.logical_not)
    yield Case("Where", [flags[1], x, positive], torch.where)
    yield Case("WeightedSum", [x, one, y, one], lambda a, s, b, t: torch.addcmul(a * s.detach(), b, t.detach()))
    yield Case("ClipTensorByScaling", [x, one * 200], lambda x, norm: x * (1 / norm).clamp(max=1), {"threshold": 1.0})


def _windows(x, normal):
    n, c, size, _ = x.shape
    three, w, half = {"kernel": 3, "pad": 1}, normal(c, c, 3, 3), {"kernel": 3, "pad": 1, "stride": 2}
    yield Case("Conv", [x, w, normal(c)], lambda *a: F.conv2d(*a, padding=1), three)
    yield Case(
        "Conv",
        [x[: max(n // 8, 1)].astype("e"), w.astype("e")],
        lambda *a: F.conv2d(*a, padding=1),
        three,
        note="float16",
    )
    yield Case("DepthwiseConv", [x, normal(c, 1, 3, 3)], lambda *a: F.conv2d(*a, padding=1, groups=c), three)
    yield Case(
        "ConvTranspose",
        [x, normal(c, c // 2, 4, 4)],
        lambda *a: F.conv_transpose2d(*a, None, 2, 1),
        half | {"kernel": 4},
    )
    for rank, shape in {1: (n, c, size**2), 2: x.shape, 3: (2, c, n // 2, size, size)}.items():
        a, window = x.reshape(shape), {"kernels": [3] * rank, "pads": [1] * 2 * rank, "strides": [2] * rank}
        conv, largest, mean = (getattr(F, f"{name}{rank}d") for name in ("conv", "max_pool", "avg_pool"))
        if min(shape[2:]) >= 3:
            yield Case(f"Conv{rank}D", [a, normal(c, c, *[3] * rank)], lambda *a, f=conv: f(*a, None, 2, 1), window)
            yield Case(f"MaxPool{rank}D", [a], lambda a, f=largest: f(a, 3, 2, 1), window)
            yield Case(f"AveragePool{rank}D", [a], lambda a, f=mean: f(a, 3, 2, 1, False, False), window)
    last = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    for kind, peer in {"MaxPool": F.max_pool2d, "AveragePool": F.avg_pool2d}.items():
        yield Case(
            kind,
            [last],
            lambda a, f=peer: f(a.movedim(-1, 1), 2).movedim(1, -1),
            {"kernel": 2, "stride": 2, "order": "NHWC"},
            note="NHWC",
        )
    yield Case("AveragePool", [x], lambda a: F.adaptive_avg_pool2d(a, 1), {"global_pooling": 1}, note="global")
    yield Case("MaxPool", [x], lambda a: a.amax((2, 3), keepdim=True), {"global_pooling": 1}, note="global")
    few = x[: n // 2]
    yield Case("Im2Col", [few], lambda a: F.unfold(a, 3, 1, 1).unflatten(2, (size, size)), three)
    yield Case(
        "Col2Im", [normal(len(few), 9 * c, size, size), few], lambda a, _: F.fold(a.flatten(2), size, 3, 1, 1), three
    )
    for mode, peers_mode in {"constant": "constant", "reflect": "reflect", "edge": "replicate"}.items():
        yield Case("PadImage", [x], lambda a, m=peers_mode: F.pad(a, [2] * 4, m), {"pad": 2, "mode": mode}, note=mode)
    for scale in (2.0, 1.5):
        scales = {"height_scale": scale, "width_scale": scale}
        yield Case(
            "ResizeNearest", [few], lambda a, s=scale: F.interpolate(a, scale_factor=s), scales, note=f"by {scale}"
        )
    yield Case("UpsampleBilinear", [few], lambda a: F.interpolate(a, None, 1.5, "bilinear", True), scales)
    yield Case(
        "Resize",
        [few],
        lambda a: F.interpolate(a, None, 2, "bilinear"),
        {"scales": [1.0, 1.0, 2.0, 2.0], "mode": "linear"},
    )


def _shapes(x, y, m):
    yield from (
        Case(kind, [x], torch.clone)
        for kind in ("Copy", "Alias", "StopGradient", "EnsureDense", "EnsureCPUOutput", "CopyFromCPUInput")
    )
    yield Case("CopyOnDeviceLike", [x, y], lambda a, _: a.clone())
    yield Case("Reshape", [x], lambda a: a.flatten(1).clone(), {"shape": [0, -1]}, 2)
    yield Case("Flatten", [x], lambda a: a.flatten(1).clone())
    yield Case("FlattenToVec", [x], lambda a: a.flatten().clone())
    yield Case("ResizeLike", [x.ravel(), y], lambda a, b: a.view_as(b).clone())
    yield Case("ExpandDims", [x], lambda a: a[None].clone(), {"dims": [0]})
    yield Case("Squeeze", [x[None]], lambda a: a[0].clone(), {"dims": [0]})
    yield Case("Transpose", [m], lambda a: a.T.contiguous())
    yield Case("NCHW2NHWC", [x], lambda a: a.movedim(1, -1).contiguous())
    yield Case("NHWC2NCHW", [x], lambda a: a.movedim(-1, 1).contiguous())
    yield Case("ChannelShuffle", [x], lambda a: F.channel_shuffle(a, 4), {"group": 4})
    yield Case("Concat", [x, y], lambda *a: torch.cat(a, 1), outputs=2)
    yield Case("Split", [x], lambda a: [part.clone() for part in a.chunk(2, 1)][0], outputs=2)  # noqa: RUF015
    yield Case("Slice", [x], lambda a: a[:, 2:].clone(), {"starts": [0, 2, 0, 0], "ends": [-1] * 4})
    yield Case("Tile", [x], lambda a: a.repeat(1, 2, 1, 1), {"tiles": 2, "axis": 1})


def _updates(w, g, positive, rate, step, table, indices):
    """PyTorch's optimizers have other conventions, so only their time is compared."""
    count, common = [torch.ones(())], {"lr": 0.01, "weight_decay": 0, "maximize": False}

    def momentum(g, m, _, w):
        sgd.sgd([w], [g], [m], fused=True, momentum=0.9, dampening=0, nesterov=False, **common)

    def adaptive(w, m, g, _):
        adagrad.adagrad(
            [w], [g], [m], count, fused=not g.is_sparse, has_sparse_grad=g.is_sparse, lr_decay=0, eps=1e-5, **common
        )

    def moments(w, m, v, g, *_):
        adam.adam([w], [g], [m], [v], [], count, fused=True, amsgrad=False, beta1=0.9, beta2=0.999, eps=1e-5, **common)

    def running(g, square, m, _):
        rmsprop.rmsprop([m], [g], [square], [], [], count, alpha=0.9, eps=1e-5, momentum=0, centered=False, **common)

    def on_rows(update, tables, indices):
        """As PyTorch's SparseAdam does it: gather the rows, update them and put them back."""
        update(*(rows := [table.index_select(0, indices) for table in tables]))
        for table, part in zip(tables, rows, strict=True):
            table.index_copy_(0, indices, part)

    picked, squares = table[indices], table**2
    for case in [
        Case("MomentumSGDUpdate", [g, w, rate, w], momentum, {"momentum": 0.9}, [0, 1, 3]),
        Case(
            "MomentumSGD",
            [g, w, rate],
            lambda g, m, _: g.copy_(m.mul_(0.9).add_(g, alpha=0.01)),
            {"momentum": 0.9},
            [0, 1],
        ),
        Case("Adagrad", [w, positive, g, rate], adaptive, outputs=[0, 1]),
        Case("Adam", [w, g, positive, g, rate, step], moments, outputs=[0, 1, 2]),
        Case("RmsProp", [g, positive, w, rate], running, outputs=["", 1, 2]),
        Case(
            "SparseAdagrad",
            [table, squares, indices, picked, rate],
            lambda w, m, i, g, r: on_rows(lambda *a: adaptive(*a, g, r), [w, m], i),
            outputs=[0, 1],
        ),
        Case(
            "SparseAdam",
            [table, table, squares, indices, picked, rate, step],
            lambda w, m, v, i, g, *_: on_rows(lambda *a: moments(*a, g), [w, m, v], i),
            outputs=[0, 1, 2],
        ),
        Case(
            "SparseMomentumSGDUpdate",
            [picked, table, rate, table, indices],
            lambda g, m, r, w, i: on_rows(lambda m, w: momentum(g, m, r, w), [m, w], i),
            {"momentum": 0.9},
            ["", 1, 3],
        ),
    ]:
        yield case._replace(compared=False)
