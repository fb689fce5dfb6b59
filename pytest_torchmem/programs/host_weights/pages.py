"""Address space that costs memory only where it is written, or where a file is read."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_FAILED = ctypes.c_void_p(-1).value
_SPAN = (ctypes.c_void_p, ctypes.c_size_t)
# Python's own `mmap` keeps a descriptor for each mapping, and a checkpoint has thousands.
_process = ctypes.CDLL(None, use_errno=True)
_process.mmap.restype = ctypes.c_void_p
_process.mmap.argtypes = (*_SPAN, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_process.munmap.argtypes = _SPAN
_process.madvise.argtypes = (*_SPAN, ctypes.c_int)
_process.mincore.argtypes = (*_SPAN, ctypes.c_char_p)
_of_files: "weakref.WeakValueDictionary[int, Pages]" = weakref.WeakValueDictionary()


class OpenFile:
    """A descriptor of our own, which is closed when nothing needs the file any longer."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


class FilePlace(NamedTuple):
    file: OpenFile
    offset: int


class Pages:
    """Zeros, or a private copy of part of a file. They are unmapped with their last tensor."""

    def __init__(self, size: int, place: FilePlace | None = None) -> None:
        self.size, self.is_file = size, place is not None
        lead = place.offset % mmap.PAGESIZE if place else 0
        self._length = lead + size
        self._start = _map(None, self._length, place and place._replace(offset=place.offset - lead))
        self.address = self._start + lead
        if place:
            _of_files[self.address] = self
        weakref.finalize(self, _process.munmap, self._start, self._length).atexit = False

    def tensor(self, dtype: torch.dtype = torch.uint8) -> Tensor:
        buffer = (ctypes.c_char * self.size).from_address(self.address)
        vars(buffer)["pages"] = self
        return torch.frombuffer(buffer, dtype=dtype, count=self.size // dtype.itemsize)

    def clear(self) -> None:
        _map(self._start, self._length, None)
        self.is_file = False

    def pin(self) -> None:
        """The virtual GPU only takes note of the addresses."""
        torch.cuda.init()  # type: ignore[no-untyped-call]
        address = ctypes.c_void_p(self.address)
        _process.cudaHostRegister(address, ctypes.c_size_t(self.size), 0)
        weakref.finalize(self, _process.cudaHostUnregister, address).atexit = False


def is_touched(address: int, size: int) -> bool:
    """Whether any of these pages, which are of no file, has been read or written."""
    lead = address % mmap.PAGESIZE
    resident = ctypes.create_string_buffer(-(-(lead + size) // mmap.PAGESIZE))
    return bool(_process.mincore(address - lead, lead + size, resident)) or 1 in resident.raw


def was_never_written(address: int, size: int) -> bool:
    """Whether memory from malloc holds only zeros. malloc has touched the pages at its ends."""
    edge = 2 * mmap.PAGESIZE
    if size <= 2 * edge or address in _of_files:
        return False
    if is_touched(address + edge, size - 2 * edge):
        return False
    if any(ctypes.string_at(at, edge) != bytes(edge) for at in (address, address + size - edge)):
        return False
    # A page that was swapped out looks untouched.
    return "VmSwap: 0 kB" in " ".join(Path("/proc/self/status").read_text().split())


def _map(at: int | None, size: int, place: FilePlace | None) -> int:
    # Without MAP_NORESERVE, Linux refuses more than it has memory for, and then refuses to fork.
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE | (_MAP_FIXED if at else 0)
    flags |= 0 if place else mmap.MAP_ANONYMOUS
    file = (place.file.descriptor, place.offset) if place else (-1, 0)
    start: int = _process.mmap(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, *file)
    if start == _FAILED:
        reason = os.strerror(ctypes.get_errno())
        raise MemoryError(f"the host has no address space for a tensor of {size} bytes: {reason}")
    # One touched byte must not cost a huge page, nor a crash a core file of the model's size.
    _process.madvise(start, size, mmap.MADV_NOHUGEPAGE)
    _process.madvise(start, size, mmap.MADV_DONTDUMP)
    return start
