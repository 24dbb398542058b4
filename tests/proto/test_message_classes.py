"""The messages behave like those of protoc's own modules, and live beside another copy of them."""

import copy
import pickle
import subprocess
import sys

import pytest
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from minifw.proto import caffe2_legacy_pb2, caffe2_pb2, metanet_pb2
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef, TensorProto

NET = NetDef(name="net", op=[OperatorDef(type="Relu", input=["x"])])
OTHER_COPY = """
from google.protobuf import descriptor_pool
from google.protobuf.internal import builder
DESCRIPTOR = descriptor_pool.Default().AddSerializedFile({serialized!r})
builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
"""
"""The calls that protoc's module makes."""
USE_BOTH = """
import pickle, {}, {}
from minifw.proto import caffe2_pb2 as ours, metanet_pb2
for module in (ours, theirs):
    segment = module.TensorProto.Segment(begin=1, end=2)
    assert type(pickle.loads(pickle.dumps(segment))) is module.TensorProto.Segment
assert ours.NetDef.FromString(theirs.NetDef(name="net").SerializeToString()).name == "net"
assert type(metanet_pb2.NetsMap().value) is ours.NetDef is not theirs.NetDef
"""


@pytest.mark.parametrize("order", [("theirs", "minifw.proto.caffe2_pb2"), ("minifw.proto.caffe2_pb2", "theirs")])
def test_another_copy_may_be_imported_before_or_after(order, tmp_path):
    file = FileDescriptorProto.FromString(caffe2_pb2.DESCRIPTOR.serialized_pb)
    file.name = "caffe2/proto/caffe2.proto"
    (tmp_path / "theirs.py").write_text(OTHER_COPY.format(serialized=file.SerializeToString()))
    script = f"import sys; sys.path.append(sys.argv[1]){USE_BOTH.format(*order)}"
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "message",
    [
        NET,
        caffe2_pb2.Argument(name="très", s=bytes(range(256)), floats=[1 / 3, 1e-45]),
        TensorProto.Segment(begin=1, end=2),
        metanet_pb2.MetaNetDef(nets=[metanet_pb2.NetsMap(key="key", value=NET)]),
        caffe2_legacy_pb2.CaffeDatum(label=3),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_survives_pickling_copying_and_text(message):
    text = text_format.Parse(str(message), type(message)())
    for other in (pickle.loads(pickle.dumps(message)), copy.copy(message), copy.deepcopy(message), text):
        assert (type(other), other) == (type(message), message)


def test_the_names_are_caffe2s():
    assert (NetDef.DESCRIPTOR.full_name, NetDef.__name__) == ("caffe2.NetDef", "NetDef")
    assert (caffe2_pb2.CUDA, caffe2_pb2.DeviceTypeProto.Name(1)) == (1, "PROTO_CUDA")
    assert (TensorProto.INT32, TensorProto.DataType.Value("INT32")) == (2, 2)
    assert type(TensorProto().segment) is TensorProto.Segment
