"""What the generated modules are made by. It takes the place of protoc's own code, for two reasons.

That code refuses any protobuf older than protoc. And it puts its names into the process's default pool, where each may
be only once, so it could not be imported beside another copy of Caffe2's messages.
"""

from typing import Any

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message_factory import GetMessageClass

_POOL = DescriptorPool()


def _reduce(message: Any) -> tuple[Any, ...]:
    """For `pickle`. Protobuf's own way looks a nested class up in the default pool."""
    return type(message), (), message.__getstate__()


def _message_class(descriptor: Any, module: str) -> Any:
    kind: Any = GetMessageClass(descriptor)
    kind.__module__ = module
    kind.__qualname__ = descriptor.full_name.removeprefix(f"{descriptor.file.package}.")
    kind.__reduce__ = _reduce
    for nested in descriptor.nested_types:
        setattr(kind, nested.name, _message_class(nested, module))
    return kind


def contents(module: str, serialized_file: bytes) -> dict[str, Any]:
    """The messages, enums and enums' values of a `FileDescriptorProto`, by their names in that module."""
    file = _POOL.AddSerializedFile(serialized_file)
    names = {"DESCRIPTOR": file}
    for name, enum in file.enum_types_by_name.items():
        names[name] = EnumTypeWrapper(enum)
        names.update((value.name, value.number) for value in enum.values)
    for name, message in file.message_types_by_name.items():
        names[name] = _message_class(message, module)
    return names
