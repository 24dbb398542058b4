"""Regenerate the protobuf modules, or with --check fail if they are out of date."""

import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
DEVICE_NAMES = ("CPU", "CUDA", "MKLDNN", "OPENGL", "OPENCL", "IDEEP", "HIP")


def module_name(source):
    return source.removesuffix(".proto").replace("/", ".") + "_pb2"


def module_text(file):
    """`minifw/proto/message_classes.py` says why it is not protoc's."""
    lines = [
        f'"""Generated from {file.name} by tools/generate_protos.py."""',
        "",
        *(f"import {module_name(source)} as _" for source in file.dependency),
        "from minifw.proto.message_classes import contents as _contents",
        "",
        f"globals().update(_contents(__name__, {file.SerializeToString()!r}))",
    ]
    return "\n".join(lines) + "\n"


def generate():
    """The text of each generated file, by its path."""
    with tempfile.TemporaryDirectory() as out:
        sources = map(str, sorted(ROOT.glob("minifw/proto/*.proto")))
        described = Path(out, "descriptors")
        if protoc.main(["protoc", f"-I{ROOT}", f"--descriptor_set_out={described}", f"--pyi_out={out}", *sources]):
            sys.exit("protoc failed")
        files = {ROOT / path.relative_to(out): path.read_text() for path in Path(out).rglob("*.pyi")}
        for file in FileDescriptorSet.FromString(described.read_bytes()).file:
            files[ROOT / file.name.replace(".proto", "_pb2.py")] = module_text(file)
    # Scripts write caffe2_pb2.CUDA for caffe2_pb2.PROTO_CUDA.
    for suffix in ("py", "pyi"):
        files[ROOT / f"minifw/proto/caffe2_pb2.{suffix}"] += "".join(f"{n} = PROTO_{n}\n" for n in DEVICE_NAMES)
    return files


if __name__ == "__main__":
    for path, text in generate().items():
        if "--check" not in sys.argv:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is out of date: run python tools/generate_protos.py")
