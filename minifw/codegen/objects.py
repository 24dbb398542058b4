"""Reading which symbols an object file uses but does not define.

macOS has Mach-O. Linux has ELF, and so has Windows, where llvmlite asks for it because LLVM's linker needs it.
"""

import struct
from collections.abc import Iterator

_ELF_MAGIC = b"\x7fELF"
_ELF_SYMBOL_TABLE = 2
_MACH_O_MAGIC = b"\xcf\xfa\xed\xfe"
_MACH_O_SYMBOL_TABLE = 2


def _name_at(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _in_elf(code: bytes) -> set[str]:
    (table,) = struct.unpack_from("<Q", code, 0x28)
    (count,) = struct.unpack_from("<H", code, 0x3C)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", code[table : table + 64 * count]))
    start, size, link = next(fields for kind, *fields in sections if kind == _ELF_SYMBOL_TABLE)
    _, names, _, _ = sections[link]
    symbols = struct.iter_unpack("<I2xH16x", code[start : start + size])
    return {_name_at(code, names + name) for name, section in symbols if name and not section}


def _load_commands(code: bytes) -> Iterator[tuple[int, int]]:
    """The kind and the offset of each. They follow the 32 bytes of Mach-O's header."""
    (count,) = struct.unpack_from("<I", code, 0x10)
    offset = 32
    for _ in range(count):
        kind, size = struct.unpack_from("<II", code, offset)
        yield kind, offset
        offset += size


def _in_mach_o(code: bytes) -> set[str]:
    """Without the underscore that it puts before each name."""
    command = next(offset for kind, offset in _load_commands(code) if kind == _MACH_O_SYMBOL_TABLE)
    start, count, names = struct.unpack_from("<8xIII", code, command)
    symbols = struct.iter_unpack("<IxB10x", code[start : start + 16 * count])
    return {_name_at(code, names + name).removeprefix("_") for name, section in symbols if not section}


def undefined_symbols(code: bytes) -> set[str]:
    if code.startswith(_ELF_MAGIC):
        return _in_elf(code)
    if code.startswith(_MACH_O_MAGIC):
        return _in_mach_o(code)
    raise RuntimeError(f"LLVM made an object that is neither ELF nor Mach-O: it starts with {code[:4]!r}")
