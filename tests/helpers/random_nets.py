"""Random convnets with branches and in-place operators, in either order."""

import numpy as np

from minifw import core


class RandomNet:
    def __init__(self, seed, training, dtype="f"):
        self.rng, self.training, self.dtype = np.random.default_rng(seed), training, dtype
        self.net, self.order = core.Net(f"random{seed}"), self.pick("NCHW", "NHWC")
        self.arrays, self.parameters = {}, []
        self.shapes = {"data": (self.pick(2, 3), self.pick(1, 3, 16, 20), self.pick(7, 10), self.pick(8, 13))}
        self.arrays["data"] = self.image(self.shapes["data"])
        x = "data"
        for _ in range(self.pick(3, 5, 8)):
            layers = (
                [self.conv] * 4 + [self.activation] * 2 + [self.norm, self.norm, self.pool, self.join, self.shuffle]
            )
            x = self.pick(*layers, self.dropout)(self.pick(x, x, x, *self.shapes))
        self.net.FC([x, self.weight(5, np.prod(self.shapes[x][1:])), self.weight(5)], "scores")
        if training:
            self.add_training()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def random(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def image(self, shape):
        x = self.random(*shape)
        return x if self.order == "NCHW" else np.moveaxis(x, 1, -1)

    def blob(self, array):
        self.arrays[name := f"given{len(self.arrays)}"] = array
        return name

    def weight(self, *shape):
        array = self.image(shape) if len(shape) == 4 else self.random(*shape)
        self.parameters.append(self.blob(array / float(np.prod(shape[1:])) ** 0.5))
        return self.parameters[-1]

    def new(self, shape):
        self.shapes[name := f"y{len(self.shapes)}"] = shape
        return name

    def window(self, x, channels, kernel, dilation=1):
        (n, _, *image), stride, pad = self.shapes[x], self.pick(1, 1, 2), kernel // 2 * dilation
        sizes = [(size + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for size in image]
        return self.new((n, channels, *sizes)), {"kernel": kernel, "stride": stride, "pad": pad, "order": self.order}

    def conv(self, x):
        c, kernel, dilation = self.shapes[x][1], self.pick(1, 3, 3, 5), self.pick(1, 1, 1, 2)
        group = self.pick(1, 1, c, *(g for g in (2, 4) if c % g == 0))
        m = group * (self.pick(1, 2) if group == c else self.pick(4, 5, 16, 24))
        y, window = self.window(x, m, kernel, dilation)
        inputs = [x, self.weight(m, c // group, kernel, kernel), *[self.weight(m) for _ in range(self.pick(0, 1))]]
        engine = self.pick("", "", "DIRECT", "WINOGRAD", "DEPTHWISE", "PLANAR")
        self.net.Conv(inputs, y, group=group, dilation=dilation, engine=engine, **window)
        return y

    def activation(self, x):
        """In place only where no gradient needs the value that it overwrites."""
        last = self.net.Proto().op[-1:]
        free = not self.training or (last and last[0].type in ("Conv", "Sum") and last[0].output[0] == x)
        y = x if free and x != "data" and self.pick(0, 1) else self.new(self.shapes[x])
        getattr(self.net, self.pick("Relu", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Elu"))(x, y)
        return y

    def norm(self, x):
        c, y = self.shapes[x][1], self.new(self.shapes[x])
        inputs, saved = [x, self.weight(c), self.weight(c)], [f"{y}_mean", f"{y}_inv_std"]
        if self.pick(0, 0, 1):
            self.net.GroupNorm(inputs, [y, *saved], group=2 - c % 2, order=self.order, epsilon=0.1)
            return y
        running = [self.blob(self.random(c)), self.blob(self.random(c) ** 2 + 0.5)]
        outputs = [y, *running, *saved] if self.training else [y]
        self.net.SpatialBN([*inputs, *running], outputs, is_test=not self.training, order=self.order, epsilon=0.1)
        return y

    def pool(self, x):
        y, window = self.window(x, self.shapes[x][1], self.pick(2, 3))
        getattr(self.net, self.pick("MaxPool", "AveragePool"))(x, y, **window)
        return y

    def join(self, x):
        n, c, *image = shape = self.shapes[x]
        if self.pick(0, 1):
            other = self.pick(*(name for name, found in self.shapes.items() if found == shape))
            getattr(self.net, self.pick("Sum", "Mul"))([x, other], y := self.new(shape))
        else:
            other = self.pick(*(name for name, found in self.shapes.items() if found[2:] == shape[2:]))
            y = self.new((n, c + self.shapes[other][1], *image))
            self.net.Concat([x, other], [y, f"{y}_sizes"], order=self.order)
        return y

    def shuffle(self, x):
        self.net.ChannelShuffle(x, y := self.new(self.shapes[x]), group=2 - self.shapes[x][1] % 2, order=self.order)
        return y

    def dropout(self, x):
        y, seeded = self.new(self.shapes[x]), core.DeviceOption(0, random_seed=7)
        self.net.Dropout(x, [y, f"{y}_mask"], ratio=0.25, is_test=not self.training, device_option=seeded)
        return y

    def add_training(self):
        self.arrays |= {"label": self.rng.integers(5, size=self.shapes["data"][0]), "step": np.int64([0])}
        self.net.SoftmaxWithLoss(["scores", "label"], ["probabilities", "loss"])
        gradients, rate = self.net.AddGradientOperators(["loss"]), self.blob(np.array([0.01], self.dtype))
        for w in (name for name in list(self.parameters) if name in gradients):
            moments = [self.blob(np.zeros_like(self.arrays[w])) for _ in range(self.pick(1, 2))]
            if len(moments) == 2:
                self.net.Adam([w, *moments, gradients[w], rate, "step"], [w, *moments], epsilon=0.1)
            else:
                outputs = [gradients[w], *moments, w]
                self.net.MomentumSGDUpdate([*outputs[:2], rate, w], outputs, momentum=0.9, nesterov=self.pick(0, 1))
        self.net.Iter("step", "step")
