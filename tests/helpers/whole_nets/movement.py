"""Operators that move elements, and those that make them from nothing."""

from math import prod

import numpy as np

from helpers.whole_nets.families import adds


def any_axis(b, x):
    return b.random.randrange(len(b.shape(x)))


@adds("Reshape ResizeLike Flatten FlattenToVec Squeeze ExpandDims Shape")
def view(b, kind):
    x = b.x(2, 3, 4)
    shape = b.shape(x)
    if kind == "Reshape":
        return b.add(kind, [x], 2, shape=b.pick(shape[::-1], (shape[0], -1), (-1, shape[-1])))
    if kind == "ResizeLike":
        return b.add(kind, [x, b.floats(*shape[::-1])])
    if kind == "Shape":
        return b.add("Reshape", [b.add("Transpose", [x]), b.add(kind, [x])], 2)
    if kind in ("Squeeze", "ExpandDims"):
        dims = [any_axis(b, x)]
        y = b.add("ExpandDims", [x], dims=dims)
        return y if kind == "ExpandDims" else b.add(kind, [y], dims=dims)
    return b.add(kind, [x])


@adds("Transpose NCHW2NHWC NHWC2NCHW")
def permutation(b, kind):
    if kind != "Transpose":
        return b.add(kind, [b.x(3, 4, 5)])
    x = b.x(2, 3, 4)
    return b.add(kind, [x], axes=b.rng.permutation(len(b.shape(x))).tolist())


@adds("Tile Concat Split Slice")
def cutting(b, kind):
    x = b.x(1, 2, 3, 4)
    axis = any_axis(b, x)
    size = b.shape(x)[axis]
    if kind == "Tile":
        return b.add(kind, [x], tiles=2, axis=axis)
    if kind == "Concat":
        return b.add(kind, [x, b.like(x)], 2, axis=axis, add_axis=b.chance(0.2))
    if kind == "Split":
        return b.add(kind, [x], 2, axis=axis, split=[size - size // 2, size // 2])
    bounds = {"starts": [0] * axis + [size // 3], "ends": [-1] * axis + [b.pick(-1, size // 3 + 1)]}
    if b.chance(0.3):
        return b.add(kind, [x, *(b.constant(bound, "i4") for bound in bounds.values())])
    return b.add(kind, [x], **bounds)


@adds("Gather BatchGather SparseToDense")
def indexing(b, kind):
    x = b.x(2, 3, 4)
    shape = b.shape(x)
    if kind == "SparseToDense":
        return b.add(kind, [b.indices(4, shape[0], least=-4), x], output_first_dim=4)
    size = shape[kind == "BatchGather"]
    indices = b.indices(size, *b.pick((4,), (2, 3)), least=-size)
    if kind == "Gather" and b.chance(0.3):
        return b.add(kind, [b.add("EnsureDense", [x]), indices])
    return b.add(kind, [x, indices], dense_gradient=1)


@adds("CopyOnDeviceLike CopyFromCPUInput EnsureCPUOutput CopyCPUToGPU CopyGPUToCPU")
def transfer(b, kind):
    x = b.x()
    if kind == "CopyOnDeviceLike":
        return b.add(kind, [x, b.like(x)])
    there, back = ("CopyGPUToCPU", "CopyCPUToGPU") if "GPU" in kind else ("EnsureCPUOutput", "CopyFromCPUInput")
    return b.add(back, [b.add(there, [x], pooled=False)])


GIVEN_TYPES = {"": "f4", "Double": "f8", "Bool": "?", "Int": "i4", "Int64": "i8"}


def mixed_in(b, x, made):
    made = made if b.value(made).dtype == b.dtype else b.as_float(made)
    return b.add(b.pick("Add", "Mul"), [x, made])


@adds("GivenTensorFill GivenTensorDoubleFill GivenTensorBoolFill GivenTensorIntFill GivenTensorInt64Fill")
@adds("GivenTensorByteStringToUInt8Fill GivenTensorStringFill")
def given(b, kind):
    x = b.x(1, 2, 3, 4)
    shape = b.shape(x)[-1:]
    numbers = np.arange(prod(shape)) % 7
    if kind == "GivenTensorStringFill":
        b.add(kind, [], shape=[2], values=["some", "words"])
        return b.add("Alias", [x])
    if "Byte" in kind:
        values = [numbers.astype("u1").tobytes()]
    else:
        values = (numbers * 0.7).astype(GIVEN_TYPES[kind.removeprefix("GivenTensor").removesuffix("Fill")]).tolist()
    return mixed_in(b, x, b.add(kind, [], shape=shape, values=values))


@adds("ConstantFill GaussianFill XavierFill MSRAFill UniformFill UniformIntFill")
def fill(b, kind):
    x = b.x(2, 3, 4)
    if kind == "UniformIntFill":
        return mixed_in(b, x, b.add(kind, [x], min=-2, max=5))
    arguments = {"ConstantFill": {"value": 0.3}, "UniformFill": {"min": -1.0, "max": 0.7}}.get(kind, {})
    return mixed_in(b, x, b.add(kind, [x], dtype=b.type_code(), **arguments))


@adds("Dropout")
def dropout(b, kind):
    return b.add(kind, [b.x()], 2, ratio=0.3, is_test=b.chance(0.2))
