"""What the generated modules are made by. It takes the place of protoc's own code, for two reasons.

That code refuses any protobuf older than protoc. And it puts its names into the process's default pool, where each may
be only once, so it could not be imported beside another copy of Caffe2's messages.
"""

from typing import Any

from google import protobuf
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message_factory import GetMessageClass

_POOL = DescriptorPool()
_STR_ESCAPES_BYTES = tuple(map(int, protobuf.__version__.split(".")[:2])) >= (6, 31)
"""Before that, `str` leaves quotes and backslashes in bytes as they are, so its text reads back wrongly."""


def _as_text(message: Any) -> str:
    from google.protobuf import text_format

    return text_format.MessageToString(message, as_utf8=True)


def _reduce(message: Any) -> tuple[Any, ...]:
    """For `pickle`. Protobuf's own way looks a nested class up in the default pool."""
    return type(message), (), message.__getstate__()


def _message_class(descriptor: Any, module: str) -> Any:
    kind: Any = GetMessageClass(descriptor)
    kind.__module__ = module
    kind.__qualname__ = descriptor.full_name.removeprefix(f"{descriptor.file.package}.")
    kind.__reduce__ = _reduce
    if not _STR_ESCAPES_BYTES:
        kind.__str__ = _as_text
    for nested in descriptor.nested_types:
        setattr(kind, nested.name, _message_class(nested, module))
    return kind


def contents(module: str, serialized_file: bytes) -> dict[str, Any]:
    """The messages, enums and enums' values of a `FileDescriptorProto`, by their names in that module."""
    file = _POOL.AddSerializedFile(serialized_file)
    names: dict[str, Any] = {"DESCRIPTOR": file}
    for name, enum in file.enum_types_by_name.items():
        names[name] = EnumTypeWrapper(enum)
        names.update((value.name, value.number) for value in enum.values)
    for name, message in file.message_types_by_name.items():
        names[name] = _message_class(message, module)
    return names
