"""From a seed to a net. Seeds take turns at featuring each operator, so that a short range has them all."""

import re

from helpers.whole_nets import (
    arithmetic,
    detection,
    effects,
    everyday,
    int8,
    large,
    layers,
    loaders,
    mathematics,
    movement,
    optimizers,
    quantized,
    segments,
    sequences,
    vision,
)
from helpers.whole_nets.builder import Builder
from helpers.whole_nets.families import FAMILIES
from minifw import core
from minifw.ops.errors import OperatorError

KINDS = sorted(FAMILIES)
GPU_ONLY = ("CopyCPUToGPU", "CopyGPUToCPU")
SHARES = {
    arithmetic: 8,
    everyday: 2,
    mathematics: 2,
    layers: 5,
    movement: 4,
    segments: 1,
    sequences: 1,
    vision: 1,
    detection: 1,
    optimizers: 1,
    quantized: 1,
    effects: 1,
    int8: 0.2,
    loaders: 0.2,
}
"""How often the other operators of a net come from each module."""
COMMON = ("Scale", "Mul", "Add", "Sub", "Sqr", "Relu", "Max", "Transpose", "Conv", "ReduceSum")
AFTER_LARGE = ("Softmax", "LayerNorm", "SpatialBN", "AveragePool", "ReduceMax", "SumSqrElements", "Sum", "Dropout")
LARGE = {10: large.winograd, 35: large.recomputation, 60: large.long_reduction}
"""By the seed's last two digits."""
SLICED = 186
"""By the seed's remainder after 500, because these nets take the longest."""
NO_GRADIENT = "it has no gradient|its gradient needs|needs a dense gradient|passes on a gradient"


def place_of(seed):
    if seed % 23 == 1 or KINDS[seed % len(KINDS)] in GPU_ONLY:
        return "gpu"
    return "checked" if seed % 23 in (2, 3) else "cpu"


def beginning_of(seed):
    """The function that starts a large net, or None."""
    return large.slicing if seed % 500 == SLICED else LARGE.get(seed % 100)


def build(seed, folder):
    """A `Builder` with its net complete. Operators with files keep them in the folder."""
    turn, featured = divmod(seed, len(KINDS))
    beginning = beginning_of(seed)
    training = turn % 3 != 2 or beginning is large.recomputation
    training &= beginning is not large.slicing  # a backward pass needs the whole batch
    dtype = "f4" if beginning else ("f4", "f2", "f4", "f8", "f4")[(turn + featured) % 5]
    b = Builder(seed, dtype, training, place_of(seed) == "gpu", folder)
    losses = []
    if beginning:
        losses.append(beginning(b))
        for _ in range(b.pick(0, 1, 2)):
            losses[0] = _add(b, b.pick(*COMMON, *AFTER_LARGE))
        b.pool = []  # the rest of the net is small
    if training and b.chance(0.15):
        b.pool.append(b.add("Gather", [b.floats(optimizers.ROWS, 6), b.indices(optimizers.ROWS, 4)]))
    for _ in range(b.pick(0, 1, 1, 2) if b.chance(0.95) else 8):
        _add(b, _any_kind(b))
    losses.append(_add(b, KINDS[featured]))
    if b.chance(0.4):
        losses.append(_add(b, _any_kind(b)))
    if training:
        _train(b, losses)
    return b


def _add(b, kind):
    return FAMILIES[kind](b, kind)


def _any_kind(b):
    if b.chance(0.4):
        return b.pick(*COMMON)
    [module] = b.random.choices(list(SHARES), list(SHARES.values()))
    kinds = [kind for kind in KINDS if FAMILIES[kind].__module__ == module.__name__]
    return b.pick(*(kind for kind in kinds if b.on_gpu or kind not in GPU_ONLY))


def _train(b, losses):
    """Differentiate as much of the net as has a gradient, and now and then take a step."""
    ops = b.net.Proto().op
    count = len(ops)
    seeds = {y: b.floats(*b.shape(y)) if b.chance(0.8) else None for y in losses}
    for skip in range(count):
        try:
            gradients = b.net.AddGradientOperators(seeds, skip)
            break
        except OperatorError as refusal:
            if not re.search(NO_GRADIENT, str(refusal)):
                raise
    else:
        return
    for op in ops[count:]:
        b.follow(op)
    trainable = [x for x in b.drawers if x in gradients and b.feeds[x].dtype == b.dtype]
    for x in trainable:
        if isinstance(dx := gradients[x], core.GradientSlice):
            rows = str(dx.values) if b.value(dx.values).dtype == b.dtype else b.as_float(str(dx.values))  # of a bag
            optimizers.update(b, b.pick(*optimizers.SPARSE.split()), x, rows, str(dx.indices))
        elif b.chance(0.3 / len(trainable)):
            optimizers.update(b, b.pick(*optimizers.DENSE.split()), x, str(dx))
