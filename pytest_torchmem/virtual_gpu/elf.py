"""Reads the dynamic symbols of a 64-bit, little-endian shared object."""

import mmap
import struct
from pathlib import Path

_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, linked section
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_DYNAMIC_SYMBOLS, _FUNCTION = 11, 2


def exported_functions(path: Path) -> list[str]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        start, count = struct.unpack_from("<40xQ12xH", image)
        sections = list(_SECTION.iter_unpack(image[start : start + count * _SECTION.size]))
        _, offset, size, link = next(one for one in sections if one[0] == _DYNAMIC_SYMBOLS)
        names = sections[link][1]
        return [
            image[names + name : image.find(b"\0", names + name)].decode()
            for name, info, section in _SYMBOL.iter_unpack(image[offset : offset + size])
            if section and info & 0xF == _FUNCTION
        ]
