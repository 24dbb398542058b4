"""One blob as bytes, and back."""

from typing import Any

from minifw.core.reference import blob_name
from minifw.ops.io.saved_blobs import decode_blob, encode_blob
from minifw.proto.caffe2_pb2 import BlobProto
from minifw.proto.files import parse_message
from minifw.workspace.current import current


def SerializeBlob(name: Any) -> bytes:
    """A blob of the current workspace, as a serialized `BlobProto`."""
    ws = current.ws
    name = blob_name(name)
    if name not in ws.blobs:
        ws.fetch(name)  # raises, with a suggestion
    return next(encode_blob(name, ws.blobs[name].value.data, chunk=-1)).SerializeToString()


def DeserializeBlob(name: Any, content: bytes) -> None:
    """Make a blob of the current workspace what `SerializeBlob` was given, on the device where that was."""
    label = f"the content for blob {blob_name(name)!r}"
    current.ws.feed(name, *decode_blob([parse_message(BlobProto, content, label)], label))
