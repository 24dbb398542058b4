"""Operators of image models and detectors: padding, indexing by tensors, and sampling at positions."""

from helpers.whole_nets.families import adds
from helpers.whole_nets.layers import Image, window
from helpers.whole_nets.movement import any_axis


@adds("Pad")
def padding(b, kind):
    x = b.x(1, 2, 3, 4)
    axis = any_axis(b, x)
    is_roomy = b.shape(x)[axis] > 3
    pads = b.pick([1, 2], [-1, 2] if is_roomy else [0, 1])
    mode = b.pick("constant", "edge", "wrap", "reflect" if is_roomy else "constant")
    if b.chance(0.5):
        return b.add(kind, [x], pads=pads, axes=[axis], mode=mode, value=0.5)
    return b.add(kind, [x, b.constant(pads, "i8"), b.floats(1), b.constant([axis], "i8")], mode=mode)


@adds("LpPool")
def norms(b, kind):
    image = Image(b)
    return b.add(kind, [image.x], **window(b, image, b.pick(2, 3)))
