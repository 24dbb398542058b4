"""A net under construction. Each operator runs on its definition as it is added, so that the next one can fit it."""

from math import prod
from random import Random

import numpy as np

from helpers.whole_nets import data
from minifw import core
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.proto.tensors import data_type_of
from minifw.workspace import Workspace

SHAPES = {1: [(20,)], 2: [(4, 6), (3, 20)], 3: [(2, 4, 6)], 4: [(2, 4, 6, 4), (1, 16, 5, 6)], 5: [(2, 2, 3, 4, 4)]}
"""By rank. They are few, so that nets share kernels."""
GROWTH = 4
"""A blob that is this much larger than the largest input is read no further."""


class Builder:
    def __init__(self, seed, dtype, training, on_gpu, folder):
        self.random = Random(seed)
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(dtype)
        self.training = training
        self.on_gpu = on_gpu
        self.folder = folder
        self.style = self.pick(*data.STYLES)
        self.net = core.Net("whole")
        self.feeds = {}
        self.drawers = {}
        """For the inputs that may change between runs, a function that gives another value."""
        self.limits = {}
        """For labels and indices, the first value that is refused."""
        self.pool = []
        """The blobs of the net's own type that later operators may read."""
        self.scratch = Workspace()
        self.scratch.root_folder = folder
        self.largest = 256
        self.count = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def value(self, name):
        return self.scratch.blobs[name].value.data

    def shape(self, name):
        return self.value(name).shape

    def name(self, stem="y"):
        self.count += 1
        return f"{stem}{self.count}"

    # Inputs

    def constant(self, array, dtype=None):
        name = self.name("x")
        with np.errstate(all="ignore"):
            self.feeds[name] = np.array(array, dtype or self.dtype)
        self.scratch.feed(name, self.feeds[name])
        return name

    def drawn(self, draw, dtype=None):
        name = self.constant(draw(), dtype)
        self.drawers[name] = draw
        return name

    def floats(self, *shape):
        style = self.pick(self.style, self.style, data.normal)
        return self.drawn(lambda: style(self.rng, shape))

    def weight(self, *shape):
        if self.style is data.whole or self.chance(0.1):
            return self.drawn(lambda: self.style(self.rng, shape))
        return self.drawn(lambda: data.normal(self.rng, shape) / prod(shape[1:]) ** 0.5)

    def positive(self, *shape):
        return self.drawn(lambda: self.rng.random(shape) + 0.1)

    def indices(self, limit, *shape, least=0):
        """With duplicates, more often than not."""
        name = self.drawn(lambda: self.rng.integers(least, limit, shape), self.pick("i4", "i8"))
        self.limits[name] = limit
        return name

    def start(self, *shape):
        self.largest = max(self.largest, prod(shape))
        self.pool.append(self.floats(*shape))
        return self.pool[-1]

    def x(self, *ranks):
        """Mostly the newest blob, reshaped if it has none of these ranks."""
        ranks = ranks or range(6)
        if not self.pool:
            return self.start(*self.pick(*SHAPES[self.pick(*filter(None, ranks))]))
        x = self.pool[-1] if self.chance(0.8) else self.pick(*self.pool)
        shape = self.shape(x)
        if len(shape) in ranks:
            return x
        rank = self.pick(*ranks)
        shape = (*shape[: rank - 1], prod(shape[rank - 1 :])) if len(shape) > rank else (1,) * rank + shape
        return self.add("Reshape", [x], 2, shape=shape[-rank:])

    def like(self, x):
        """A blob in the shape of x: one of the net's, maybe x itself, or an input that mostly equals x."""
        if self.chance(0.5):
            return self.pick(x, *(name for name in self.pool if self.shape(name) == self.shape(x)))
        other = self.floats(*self.shape(x))
        if self.chance(0.5):
            self.feeds[other] = np.where(self.rng.random(self.shape(x)) < 0.7, self.value(x), self.feeds[other])
            self.scratch.feed(other, self.feeds[other])
        return other

    # Operators

    def target(self, x):
        """A name for a result of the same type as x: now and then x itself."""
        return x if self.chance(0.05 if self.training else 0.3) else self.name()

    def add(self, kind, inputs, outputs=1, /, pooled=True, **arguments):
        """`outputs` is their names or their number. Returns the first."""
        outputs = [self.name() for _ in range(outputs)] if isinstance(outputs, int) else outputs
        self.net.Proto().op.append(core.CreateOperator(kind, inputs, outputs, **arguments))
        self.follow(self.net.Proto().op[-1])
        for y in reversed(outputs if pooled else []):
            value = self.value(y)
            if isinstance(value, np.ndarray) and value.dtype == self.dtype and 0 < value.size <= GROWTH * self.largest:
                self.pool.append(y)
        return outputs[0] if outputs else None

    def follow(self, op):
        plain = OperatorDef()
        plain.CopyFrom(op)
        plain.engine = "NUMPY"
        plain.device_option.random_seed = 1
        if op.type in ("CopyCPUToGPU", "CopyGPUToCPU"):
            plain.type = "Copy"
        self.scratch.run(plain)

    def as_float(self, x):
        """x in the net's own type. Only floats pass a gradient back."""
        dtype = self.value(x).dtype
        y = self.add("Cast", [x], pooled=dtype.kind == "f", to=self.type_code(), from_type=self.type_code(dtype))
        return y if dtype.kind == "f" else self.add("StopGradient", [y])

    def type_code(self, dtype=None):
        return data_type_of(np.dtype(dtype or self.dtype))
