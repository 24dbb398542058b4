"""Convolution and its gradients in float64, one output pixel and one tap at a time. Arrays are channels-first."""

import numpy as np


class Convolution:
    """Takes Conv's list arguments: `pads` has the leading pads, then the trailing ones."""

    def __init__(self, strides, pads, dilations, group=1):
        self.strides, self.pads, self.dilations, self.group = strides, pads, dilations, group

    def __repr__(self):
        return f"Convolution(**{vars(self)})"

    def arguments(self, w):
        return {"kernels": w.shape[2:], **vars(self)}

    def output_shape(self, x, w):
        rank = x.ndim - 2
        padded = np.add(x.shape[2:], self.pads[:rank]) + self.pads[rank:]
        spans = np.multiply(self.dilations, np.subtract(w.shape[2:], 1)) + 1
        return (len(x), len(w), *((padded - spans) // self.strides + 1).tolist())

    def _terms(self, x, w):
        """For each output pixel and tap that meet inside the image: their indices in y and w, and the one in x."""
        for pixel in np.ndindex(self.output_shape(x, w)[2:]):
            for tap in np.ndindex(w.shape[2:]):
                parts = zip(pixel, tap, self.strides, self.dilations, self.pads, strict=False)
                source = [o * stride + t * dilation - pad for o, t, stride, dilation, pad in parts]
                if all(0 <= i < size for i, size in zip(source, x.shape[2:], strict=True)):
                    yield (..., *pixel), (..., *tap), (..., *source)

    def _grouped(self, array, axis):
        """A float64 copy with one axis split into (group, member)."""
        split = (self.group, array.shape[axis] // self.group)
        return np.array(array, np.float64).reshape(*array.shape[:axis], *split, *array.shape[axis + 1 :])

    def forward(self, x, w, b=None):
        shape = self.output_shape(x, w)
        xs, ws, y = self._grouped(x, 1), self._grouped(w, 0), self._grouped(np.zeros(shape), 1)
        for pixel, tap, source in self._terms(x, w):
            y[pixel] += np.einsum("ngc,gmc->ngm", xs[source], ws[tap])
        return y.reshape(shape) + (0 if b is None else b.reshape(-1, *[1] * (x.ndim - 2)))

    def gradients(self, x, w, dy):
        """dx and dw."""
        xs, ws, dys = self._grouped(x, 1), self._grouped(w, 0), self._grouped(dy, 1)
        dx, dw = np.zeros_like(xs), np.zeros_like(ws)
        for pixel, tap, source in self._terms(x, w):
            dx[source] += np.einsum("ngm,gmc->ngc", dys[pixel], ws[tap])
            dw[tap] += np.einsum("ngm,ngc->gmc", dys[pixel], xs[source])
        return dx.reshape(x.shape), dw.reshape(w.shape)


def in_order(array, order):
    """Channels-first images or filters in Caffe2's `order`. A bias has no order."""
    return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if order == "NHWC" and array.ndim > 1 else array


def algorithms(convolution, w):
    """The algorithms that must accept a floating-point convolution with these channels-first filters."""
    group, dense = convolution.group, convolution.group == 1
    names = ["NUMPY", "DIRECT"]
    if not dense and (w.shape[1] == 1 or max(w.shape[1], len(w) // group) <= 4):
        names.append("DEPTHWISE")
    if dense and w.shape[2:] in ((3, 3), (5, 5)) and {*convolution.strides, *convolution.dilations} == {1}:
        names.append("WINOGRAD")
    return names
