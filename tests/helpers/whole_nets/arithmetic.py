"""Elementwise operators, reductions and losses."""

from math import prod

from helpers.whole_nets.families import adds

UNARY_ARGUMENTS = {
    "Scale": [{"scale": 0.17677}, {"scale": 1 / 255}, {"scale": -2.0}],
    "LeakyRelu": [{}, {"alpha": 0.0}],
    "Elu": [{}, {"alpha": 0.5}],
    "Gelu": [{}, {"fast_gelu": True}],
    "Clip": [{"min": -0.3, "max": 1.0}, {"min": 0.0}, {"max": 0.7}],
}


@adds("Abs Sign Negative Scale Exp Log Sqr Sqrt Relu LeakyRelu Elu Selu Sigmoid HardSigmoid Tanh Softplus Swish")
@adds("Gelu Clip Erf Alias StopGradient EnsureDense Copy Expm1 Log1p Reciprocal Softsign Floor Ceil Round")
@adds("Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh")
def unary(b, kind):
    x = b.x()
    if kind in ("Log", "Sqrt") and b.chance(0.7):
        x = b.add("Abs", [x])
    return b.add(kind, [x], [b.target(x)], **b.pick(*UNARY_ARGUMENTS.get(kind, [{}])))


def operands(b):
    """Two blobs that broadcast to the first one's shape, and the arguments that say how."""
    x = b.x()
    shape = b.shape(x)
    if not shape or b.chance(0.5):
        return [x, b.like(x)], {}
    axis = b.random.randrange(len(shape))
    if b.chance(0.3):
        return [x, b.floats(shape[axis])], {"broadcast": 1, "axis": axis}
    if b.chance(0.5):
        return [x, b.add(b.pick("ReduceMax", "ReduceMin", "ReduceMean"), [x], axes=[axis])], {}
    return [x, b.floats(*b.pick(shape[axis:], (1,)))], {}


@adds("Add Sub Mul Div Pow Mod")
def binary(b, kind):
    if kind == "Pow" and b.chance(0.4):
        b.add(kind, [b.x()], exponent=b.pick(2.0, 3.0, -1.0, 0.5, -0.75, 0.0))
    inputs, arguments = operands(b)
    if kind != "Pow" and b.chance(0.1):
        shape = b.shape(inputs[0])
        whole = [b.drawn(lambda: b.rng.choice([-7, -2, 1, 3, 2**31 - 1], shape), "i4") for _ in range(2)]
        b.as_float(b.add(kind, whole))
    return b.add(kind, inputs, [b.target(inputs[0])], **arguments)


@adds("EQ NE LT LE GT GE And Or Xor Not Where")
def choice(b, kind):
    inputs, arguments = operands(b)
    x = inputs[0]
    is_comparison = len(kind) == 2 and kind != "Or"
    condition = b.add(kind if is_comparison else b.pick("GT", "EQ"), inputs, **arguments)
    if kind == "Not":
        condition = b.add(kind, [condition], [b.target(condition)])
    elif kind in ("And", "Or", "Xor"):
        condition = b.add(kind, [condition, b.add("LE", [x, b.like(x)])])
    if kind != "Where" and b.chance(0.3):
        return b.add("Mul", [x, b.as_float(condition)])
    return b.add("Where", [condition, x, b.like(x)], [b.target(x)])


@adds("Sum Mean Max Min WeightedSum")
def combination(b, kind):
    x = b.x()
    inputs = [x, *(b.like(x) for _ in range(b.pick(1, 1, 2)))]
    if kind != "WeightedSum" and b.chance(0.3):
        return b.add(kind, [*inputs, b.floats(*b.shape(x)[-1:])], [b.target(x)], broadcast=1)
    if kind != "WeightedSum":
        return b.add(kind, inputs, [b.target(x)])
    pairs = [blob for given in inputs for blob in (given, b.weight(1))]
    return b.add(kind, pairs, [b.target(x)], grad_on_w=b.pick(0, 1))


@adds("Cast HalfToFloat FloatToHalf")
def conversion(b, kind):
    x = b.x()
    if kind == "Cast":
        dtype = b.pick("f2", "f4", "f8", "?", "i4")
        if dtype == "i4":
            x = b.add("Where", [b.add("EQ", [x, x]), b.add("Clip", [x], min=-99.0, max=99.0), b.positive(*b.shape(x))])
        return b.as_float(b.add("Cast", [x], to=b.type_code(dtype), from_type=b.type_code()))
    single = x if b.dtype == "f4" else b.add("Cast", [x], to=b.type_code("f4"), from_type=b.type_code())
    single = b.add("HalfToFloat", [b.add("FloatToHalf", [single], clip=b.pick(0, 1))])
    return single if b.dtype == "f4" else b.as_float(single)


def some_axes(b, x):
    rank = len(b.shape(x))
    return sorted(b.random.sample(range(rank), b.random.randint(1, rank)))


@adds("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare")
@adds("ReduceLogSum ReduceLogSumExp")
def reduction(b, kind):
    x = b.x(1, 2, 3, 4, 5)
    return b.add(kind, [x], axes=some_axes(b, x), keepdims=b.pick(0, 1))


@adds("AveragedLoss SumElements SumSqrElements")
def total(b, kind):
    return b.add(kind, [b.x()], **({} if kind == "AveragedLoss" else {"average": b.pick(0, 1)}))


@adds("ReduceFrontSum ReduceFrontMean ReduceBackSum ReduceBackMean")
def end_reduction(b, kind):
    x = b.x(2, 3, 4)
    shape = b.shape(x)
    length = shape[0 if "Front" in kind else -1]
    lengths = [b.indices(length + 1, prod(shape) // length)] if b.chance(0.5) else []
    return b.add(kind, [x, *lengths])


@adds("ArgMax ArgMin")
def position(b, kind):
    x = b.x(2, 3, 4)
    positions = b.add(kind, [x], axis=1, keepdims=0, select_last_index=b.pick(0, 1))
    return b.add("BatchGather", [x, positions], match_outer=1)


@adds("Softmax LogSoftmax Hardmax")
def softmax(b, kind):
    x = b.x(2, 3, 4)
    return b.add(kind, [x], [b.target(x)], axis=b.pick(1, -1), single_axis=b.pick(0, 1))


@adds("Accuracy LabelCrossEntropy SoftmaxWithLoss")
def classification(b, kind):
    x = b.x(2)
    rows, classes = b.shape(x)
    if kind == "LabelCrossEntropy":
        return b.add(kind, [b.add("Softmax", [x]), b.indices(classes, rows)])
    if kind == "Accuracy":
        b.add(kind, [x, b.indices(classes, rows)], top_k=b.pick(1, 2))
        return x
    is_soft = b.chance(0.3)
    if is_soft:
        label = b.drawn(lambda: b.rng.multinomial(8, [1 / classes] * classes, rows) / 8)
    else:
        label = b.indices(classes, rows)
    weight = [b.positive(rows)] if b.chance(0.3) else []
    outputs = [b.name(), b.name()]
    b.add(kind, [x, label, *weight], outputs, label_prob=is_soft)
    return outputs[1]


@adds("SigmoidCrossEntropyWithLogits SquaredL2Distance")
def distance(b, kind):
    x = b.x()
    if kind == "SquaredL2Distance":
        return b.add(kind, [x, b.like(x)])
    shape = b.shape(x)
    target = b.drawn(lambda: b.rng.choice([0, 1, 0.3], shape))
    return b.add(kind, [x, target], **b.pick({}, {"log_D_trick": 1}, {"unjoined_lr_loss": 1}))
