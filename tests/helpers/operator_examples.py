"""Operators and arguments that have no recordings, each with a plain float64 reference.

Expected gradients are central differences of the reference.
"""

import math

import numpy as np

from helpers.recordings import Case
from minifw.core import CreateOperator

rng = np.random.default_rng(0)
EXAMPLES = []


def real(*shape):
    return rng.standard_normal(shape).astype("f4").astype("f8")


def positive(*shape):
    return np.array(np.abs(real(*shape)) + 0.5)


def truths(*shape):
    return real(*shape) > 0


def ints(*elements, dtype="i4"):
    return np.array(elements, dtype)


def slope(reference, inputs, i, dy, step=1e-6):
    dx = np.zeros(inputs[i].shape)
    for index in np.ndindex(dx.shape):
        for sign in (1, -1):
            moved = [x.copy() for x in inputs]
            moved[i][index] += sign * step
            y = reference(*moved)
            dx[index] += sign * np.sum(dy * (y[0] if isinstance(y, tuple) else y)) / (2 * step)
    return dx


def example(kind, inputs, reference, wrt=(), outputs=("y",), **arguments):
    """`wrt` numbers the inputs that get a gradient from the first output. A number among `outputs` is that input."""
    names = [f"x{i}" for i in range(len(inputs))]
    outputs = [names[y] if isinstance(y, int) else y for y in outputs]
    results = reference(*(x.copy() for x in inputs))
    results = dict(zip(outputs, map(np.asarray, results if isinstance(results, tuple) else [results]), strict=False))
    dout = {outputs[0]: real(*results[outputs[0]].shape)} if wrt else {}
    din = {names[i]: slope(reference, inputs, i, *dout.values()) for i in wrt}
    op = CreateOperator(kind, names, outputs, **arguments)
    name = f"{kind}-{sum(case.op.type == kind for case in EXAMPLES)}"
    EXAMPLES.append(Case(name, "", op, dict(zip(names, inputs, strict=True)), results, None, {}, dout, din, {}))


def elu(x, alpha):
    return np.where(x > 0, x, alpha * (np.exp(x) - 1))


for kind, reference in {
    "Abs": np.fabs,
    "Exp": np.exp,
    "Sqr": np.square,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Swish": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "Selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "Gelu": np.vectorize(lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2),
    "Alias": np.array,
    "EnsureDense": np.array,
    "FlattenToVec": np.ravel,
    "SumElements": np.sum,
}.items():
    example(kind, [real(2, 3) * 2], reference, [0])
    example(kind, [np.array(real())], reference, [0])
example("Log", [positive(5)], np.log, [0])
example("Sqrt", [positive(5)], np.sqrt, [0])
example("Sign", [np.array([-2.0, 0, 3])], lambda x: [-1.0, 0, 1])
example("Abs", [ints(-2, 0, 3)], lambda x: ints(2, 0, 3))
example("Selu", [real(6)], lambda x: 2 * elu(x, 0.5), [0], alpha=0.5, scale=2)
example("Elu", [real(6)], lambda x: elu(x, 0), [0], alpha=0)
example("LeakyRelu", [real(6)], lambda x: elu(x, 0), [0], alpha=0)
for exponent in (0, 1, 2, -1.5):
    example("Pow", [positive(4)], lambda x, e=exponent: x**e, [0], exponent=exponent)
example("Pow", [real(4)], lambda x: x * x * x, [0], exponent=3)
example("Pow", [positive(2, 1), real(3)], np.power, [0, 1])
example("Pow", [positive(2, 3), real(2)], lambda a, b: a ** b[:, None], [0, 1], broadcast=1, axis=0)
example("Div", [ints(7, -7, 7, -7, -6), ints(2, 2, -2, -2, 3)], lambda a, b: ints(3, -3, -3, 3, -2))

for kind, function in {"Min": np.min, "Max": np.max, "Mean": np.mean}.items():
    example(kind, [real(2, 3) for _ in range(3)], lambda *xs, f=function: f(xs, axis=0), [0, 1, 2])
for kind, function in {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}.items():
    example(kind, [np.array([[1.0], [2], [np.nan]]), np.array([1.0, 2, 3])], function)
    example(kind, [ints([1, 2], [3, 1]), ints(1, 3)], lambda a, b, f=function: f(a.T, b).T, broadcast=1, axis=0)
for kind, function in {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor}.items():
    example(kind, [np.array([[True], [False]]), np.array([True, False])], function)
example("Not", [truths(6)], np.logical_not)
example("Where", [truths(2, 3), real(2, 3), real(2, 3)], np.where, [1, 2])
example(
    "Where", [truths(4), real(4, 4), real(4, 4)], lambda c, a, b: np.where(c, a.T, b.T).T, [1, 2], broadcast_on_rows=1
)

for kind, function in {"ReduceMax": np.max, "ReduceMin": np.min}.items():
    example(kind, [real(2, 3, 4)], lambda x, f=function: f(x, (0, 2), keepdims=True), [0], axes=[-1, 0])
    example(kind, [real(2, 3)], function, [0], keepdims=0)
example("SumElements", [real(2, 3)], np.mean, [0], average=1)
example("SumSqrElements", [real(2, 3)], lambda x: np.vdot(x, x))
example("SumSqrElements", [real(2, 3)], lambda x: np.vdot(x, x) / 6, average=1)
example("ArgMax", [np.array([[1.0, 3, 3], [5, 2, 0]])], lambda x: [[1], [0]])
example("ArgMin", [ints([1, 3, 3], [5, 2, 3])], lambda x: [0, 1, 0], axis=0, keepdims=0)
for name, function in {"Sum": sum, "Mean": lambda part: sum(part) / max(len(part), 1)}.items():

    def leading(x, lengths, f=function):
        return np.array([f(row[:length]) for row, length in zip(x, lengths, strict=True)], "f8")

    example(f"ReduceBack{name}", [real(3, 4), ints(4, 0, 2)], leading, [0])
    example(f"ReduceFront{name}", [real(4, 3), ints(1, 4, 0, dtype="i8")], lambda x, n, f=leading: f(x.T, n), [0])

example("Shape", [real(2, 0, 4)], lambda x: [2, 0, 4])
example("Shape", [real(2, 3, 4)], lambda x: [4, 2], axes=[-1, 0])
example("ResizeLike", [real(2, 3), ints([1, 2], [3, 4], [5, 6])], lambda x, like: x.reshape(3, 2), [0])
example("Tile", [real(2, 3)], lambda x: np.hstack([x, x]), [0], tiles=2, axis=-1)
example("Tile", [real(2, 3), ints(3), ints(0, dtype="i8")], lambda x, *_: np.vstack([x, x, x]), [0])
example("Split", [real(2, 5)], lambda x: (x[:, :2], x[:, 2:]), [0], ["y", "unused"], split=[2, 3])
example("CopyFromCPUInput", [real(3)], np.array)
example("EnsureCPUOutput", [real(3)], np.array)
for mode in ("constant", "reflect", "edge"):
    example(
        "PadImage",
        [real(1, 2, 3, 4)],
        lambda x, mode=mode: np.pad(x, [(0, 0), (0, 0), (0, 2), (3, 0)], mode)[:, :, 1:, :-2],
        [0],
        pads=[-1, 3, 2, -2],
        mode=mode,
    )
example("ConstantFill", [real(2)], lambda x: [0.5, 0.5], value=0.5)
example("ConstantFill", [ints(2, 1), np.array([3.0])], lambda *_: [[3.0], [3.0]], input_as_shape=1)
example("Dropout", [real(4)], lambda x: (x, np.ones(4, bool)), [0], ["y", "mask"], is_test=1)


def add_at(table, indices, rows):
    for index, row in zip(indices.flat, rows.reshape(-1, *table.shape[1:]), strict=True):
        table[index] += row
    return table


REPEATED = ints(1, 3, 1, -3)
example("Gather", [real(4, 2), ints([0, -1], [0, 2])], lambda x, i: x[i], [0], dense_gradient=1)
example("BatchGather", [real(2, 4, 3), ints(1, 1, 3, dtype="u1")], lambda x, i: x[:, i], [0])
example(
    "Gather",
    [real(2, 4, 3), ints([1, 2], [0, 0])],
    lambda x, i: np.stack([x[0][i[0]], x[1][i[1]]]),
    [0],
    axis=1,
    match_outer=1,
)
example("SparseToDense", [REPEATED, real(4, 2), real(4, 2)], lambda i, v, like: add_at(0 * like, i, v), [1])
example("SparseToDense", [ints(2, 0, 2), real(3)], lambda i, v: add_at(np.zeros(3), i, v), [1])
example("SparseToDense", [ints(2, 0), real(2)], lambda i, v: add_at(np.zeros(5), i, v), [1], output_first_dim=5)
example(
    "ScatterWeightedSum",
    [real(4, 2), real(1), REPEATED, real(4, 2), real(1), real(4, 2), real(1)],
    lambda x, w, i, a, u, b, v: add_at(x * [[1], w, [1], w], i, a * u + b * v),
    outputs=[0],
)


def momentum_step(grad, moment, lr, nesterov):
    new = 0.75 * moment + lr * grad
    return 1.75 * new - 0.75 * moment if nesterov else new, new


def sparse_momentum(grad, moment, lr, param, indices, nesterov):
    for k, i in enumerate(indices):
        grad[k], moment[i] = momentum_step(grad[k], moment[i], lr, nesterov)
        param[i] -= grad[k]
    return grad, moment, param


def sparse_adagrad(param, moment, indices, grad, lr):
    for i, g in zip(indices.flat, grad.reshape(-1, 2), strict=True):
        g += 0.25 * param[i]
        moment[i] += g**2
        param[i] += lr * g / (moment[i] ** 0.5 + 1e-5)
    return param, moment


def sparse_adam(param, m, v, indices, grad, lr, count, rectified):
    t, longest = count.item() + 1, 2 / 0.001 - 1
    length = longest - 2 * t * 0.999**t / (1 - 0.999**t)
    for k, i in enumerate(indices):
        m[i] += 0.1 * (grad[k] - m[i])
        v[i] += 0.001 * (grad[k] ** 2 - v[i])
        grad[k] = m[i] / (1 - 0.9**t)
        if not rectified or length >= 5:
            grad[k] *= (1 - 0.999**t) ** 0.5 / (v[i] ** 0.5 + 1e-5)
        if rectified and length >= 5:
            grad[k] *= ((length - 4) * (length - 2) * longest / (longest - 4) / (longest - 2) / length) ** 0.5
        param[i] += lr * grad[k]
    return param, m, v, grad


def rms_prop(grad, mean_square, moment, lr):
    mean_square = 0.9 * mean_square + 0.1 * grad**2
    moment = 0.5 * moment + lr * grad / (1e-5 + mean_square) ** 0.5
    return moment, mean_square, moment


for flag in (0, 1):
    sgd = {"momentum": 0.75, "nesterov": flag}
    example("MomentumSGD", [real(4), real(4), real(1)], lambda *x, n=flag: momentum_step(*x, n), (), [0, 1], **sgd)
    inputs = [real(4, 2), real(4, 2), real(1), real(4, 2), REPEATED]
    example("SparseMomentumSGDUpdate", inputs, lambda *x, n=flag: sparse_momentum(*x, n), (), [0, 1, 3], **sgd)
    for count in (2, 40):
        inputs = [real(4, 2), real(4, 2), positive(4, 2), REPEATED, real(4, 2), real(1), ints(count)]
        example("SparseAdam", inputs, lambda *x, r=flag: sparse_adam(*x, r), (), [0, 1, 2, "step"], enableRAdam=flag)
for indices in (REPEATED.reshape(2, 2), ints()):
    inputs = [real(4, 2), positive(4, 2), indices, real(*indices.shape, 2), real(1)]
    example("SparseAdagrad", inputs, sparse_adagrad, (), [0, 1], weight_decay=0.25)
example("RmsProp", [real(4), positive(4), real(4), real(1)], rms_prop, (), [0, 1, 2], momentum=0.5)
example("ClipTensorByScaling", [real(4), np.array(8.0)], lambda x, norm: x / 4, threshold=2)
example("ClipTensorByScaling", [real(4), np.array(0.0)], lambda x, norm: x, threshold=2)
example("ClipTensorByScaling", [real(4), np.array([8.0]), np.array([3.0])], lambda x, *_: x * 0.75, threshold=2)


def normalised(x, scale, bias, mean, var):
    return (x - mean) / np.sqrt(var + 1e-5) * scale + bias


def from_sums(x, scale, bias, mean, var, sums, squares):
    m, v = sums / 8, squares / 8 - (sums / 8) ** 2
    return normalised(x, scale, bias, m, v), 0.9 * mean + 0.1 * m, 0.9 * var + 0.1 * v * 8 / 7, m, (v + 1e-5) ** -0.5


def gradient_from_sums(x, scale, dy, mean, inv_std, dscale, dbias):
    return scale * inv_std * (dy - dbias / 8 - (x - mean) * inv_std * dscale / 8), dscale / 2, dbias / 2


def group_norm(x, scale, bias):
    rows = x.reshape(2, 2, -1)
    standard = normalised(rows, 1, 0, rows.mean(2, keepdims=True), rows.var(2, keepdims=True))
    return (standard.reshape(x.shape).T * scale[:, None] + bias[:, None]).T


TRAINING = ["y", 3, 4, "saved_mean", "saved_inv_std"]
statistics = [real(3), real(3), real(3), positive(3)]
example("SpatialBN", [real(2, 2, 3), *statistics], normalised, [0, 1, 2], is_test=1, order="NHWC")
example(
    "SpatialBN",
    [real(4, 3), *statistics],
    lambda x, scale, bias, *_: normalised(x, scale, bias, x.mean(0), x.var(0)),
    [0, 1, 2],
    TRAINING,
    is_test=0,
)
inputs = [real(4, 3), *statistics, real(3), positive(3) + 8]
example("SpatialBN", inputs, from_sums, (), TRAINING, is_test=0, num_batches=2)
inputs = [real(4, 3), real(3), real(4, 3), real(3), positive(3), real(3), real(3)]
example("SpatialBNGradient", inputs, gradient_from_sums, (), ["dx", 5, 6], num_batches=2)
example("GroupNorm", [real(2, 4, 3), real(4), real(4)], group_norm, [0, 1, 2], group=2)
example("GroupNorm", [real(2, 6), real(6), real(6)], group_norm, [0, 1, 2], group=2)
