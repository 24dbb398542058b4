"""An operator and its gradient as two Python functions."""

import numpy as np

from minifw import core, workspace


def sine(inputs, outputs):
    outputs[0].feed(np.sin(inputs[0].data))


def sine_gradient(inputs, outputs):
    x, _y, dy = inputs  # the forward inputs, the forward outputs, and the outputs' gradients
    outputs[0].reshape(x.shape)
    outputs[0].data[...] = np.cos(x.data) * dy.data


net = core.Net("sine")
y = net.Python(sine, sine_gradient)(["x"], ["y"])
gradients = net.AddGradientOperators([y.Scale([], "loss", scale=2.0)])

workspace.FeedBlob("x", np.array([0, np.pi / 3], np.float32))
workspace.RunNetOnce(net)
print("slope of 2 sin(x) at 0 and pi/3: {:.2f} {:.2f}".format(*workspace.FetchBlob(gradients["x"])))
