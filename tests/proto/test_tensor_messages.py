import numpy as np
import pytest

from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import Argument, TensorProto
from minifw.proto.tensors import to_array, to_tensor


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "?"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 70)])
def test_arrays_survive(dtype, shape):
    x = np.array(np.random.default_rng(0).integers(-200, 200, shape) / 3).astype("i8" if dtype[-2:-1] != "f" else "f8")
    x = x.astype(dtype).T
    y = to_array(TensorProto.FromString(to_tensor(x).SerializeToString()))
    np.testing.assert_array_equal(y, x.astype(x.dtype.newbyteorder("=")), strict=True)


def test_bulk_floats_are_what_protobuf_would_store():
    x = np.linspace(-1, 1, 300, dtype="f4").reshape(20, 15).T
    assert to_tensor(x) == TensorProto(dims=x.shape, data_type=TensorProto.FLOAT, float_data=x.ravel().tolist())
    assert make_argument("values", x) == Argument(name="values", floats=x.ravel().tolist())


def test_packed_encodings():
    packed = TensorProto(dims=[3], data_type=TensorProto.BYTE, byte_data=b"\0\x7f\xff")
    assert to_array(packed).tolist() == [0, 127, 255]
    truncated = TensorProto(dims=[2], data_format=TensorProto.FMT_BFLOAT16, raw_data=b"\x80\x3f\x20\xc0")
    assert to_array(truncated).tolist() == [1.0, -2.5]


@pytest.mark.parametrize("dims", [[3], [-1], [-1, -2], [1 << 40, 1 << 40]])
def test_a_shape_must_match_its_elements(dims):
    with pytest.raises(ValueError, match="but there are 2 elements"):
        to_array(TensorProto(dims=dims, float_data=[1, 2]))
