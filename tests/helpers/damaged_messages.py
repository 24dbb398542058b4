"""Bytes and protobuf messages with a small change."""

from collections.abc import MutableSequence

from helpers.damaged_operators import FLOATS, INTEGERS
from minifw.ops.schema import REGISTRY
from minifw.proto.metanet_pb2 import MetaNetDef

WORDS = [
    b"",
    b"x",
    b"y",
    b"w",
    b"\xff",
    b"NHWC",
    b"Tensor",
    b"DBReader",
    b"Add",
    b"Expand",
    b"ConstantOfShape",
    b"Tile",
]


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = (rng.randrange(len(data) + 1) for _ in range(2))
        new = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff\xff\xff\x7f", b"\0", b"9" * 12, data[other:][:30]])
        data[at : at + rng.choice([len(new)] * 6 + [0, 0, 20, len(data)])] = new
    return bytes(data)


def _is_repeated(value):
    """No way to ask the field works in both protobuf 5 and 7."""
    return isinstance(value, MutableSequence)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if _is_repeated(value) else [value]:
                yield from _messages(child)


def _scalar(rng, field):
    if field.enum_type:
        return rng.choice(list(field.enum_type.values_by_number))
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE, field.TYPE_BOOL):
        return rng.choice([False, True] if field.type == field.TYPE_BOOL else FLOATS)
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        word = rng.choice([rng.choice(WORDS), rng.choice(sorted(REGISTRY)).encode()])
        return word if field.type == field.TYPE_BYTES else word.decode(errors="replace")
    return rng.choice(INTEGERS) if field.type == field.TYPE_INT64 else rng.choice(INTEGERS) % 2**31


def _replacement(rng, message, field):
    """Often what the field holds elsewhere, such as another blob's name, or a number next to that."""
    values = [value for part in _messages(message) for each, value in part.ListFields() if each is field]
    values = [item for value in values for item in (value if _is_repeated(value) else [value])]
    if not values or rng.random() < 0.6:
        return _scalar(rng, field)
    value = rng.choice(values)
    return value ^ rng.choice([0, 1, 2]) if field.type == field.TYPE_INT64 else value


def damage_field(rng, message):
    """Set, drop or repeat one field, so that the message still parses."""
    part = rng.choice(list(_messages(message)))
    field = rng.choice([field for field, _ in part.ListFields()] * 8 + list(part.DESCRIPTOR.fields))
    value = getattr(part, field.name)
    if _is_repeated(value) and value and rng.random() < 0.9:
        at = rng.randrange(len(value))
        if rng.random() < 0.2:
            value.extend([value[at]] * rng.choice([1, 70]))
        elif field.message_type or rng.random() < 0.2:
            del value[at]
        else:
            value[at] = _replacement(rng, message, field)
    elif field.message_type or _is_repeated(value) or rng.random() < 0.2:
        part.ClearField(field.name)
    elif field.name == "content" and part.name == "!!META_NET_DEF":
        part.content = damaged_message(rng, MetaNetDef, part.content)
    else:
        setattr(part, field.name, _replacement(rng, message, field))


def damaged_message(rng, kind, data):
    if rng.random() < 0.3:
        return damaged_bytes(rng, data)
    damage_field(rng, message := kind.FromString(data))
    return message.SerializePartialToString()
