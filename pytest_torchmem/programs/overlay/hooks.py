"""Tells the library, in each Python process of the program, what a file is being opened for."""

import builtins
import ctypes
import functools
import io
import os
import pathlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.programs.overlay.caches import cache_folders
from pytest_torchmem.virtual_gpu.import_hooks import after_import

# `enum intent` in csrc/overlay.h.
_TEXT, _BINARY, _CHECKPOINT = 1, 2, 3

_library: ctypes.CDLL


def install() -> None:
    """Call it as Python starts. It raises if the process would write to the real disk."""
    global _library
    _library = ctypes.CDLL(None)
    if not hasattr(_library, "torchmem_overlay_scratch"):
        raise MeasurementError(
            f"The overlay that protects your files is not loaded in {sys.executable}, so the "
            "program must not run. It needs a dynamically linked Python that honours LD_PRELOAD, "
            "and XDG_CACHE_HOME on a file system from which programs may run."
        )
    _library.torchmem_overlay_scratch.restype = ctypes.c_char_p
    if isinstance(io.open, _AnnouncingOpen):
        return
    announcing = _AnnouncingOpen(io.open)
    # Python 3.10's pathlib holds on to the function.
    for owner in (builtins, io, getattr(pathlib, "_NormalAccessor", None)):
        if owner is not None:
            setattr(owner, "open", announcing)  # noqa: B010
    _add_caches()
    # A script may set HF_HOME or the like in its first lines.
    for name in ("huggingface_hub.constants", "torch.hub", "triton", "torch.utils.cpp_extension"):
        after_import(name, lambda _: _add_caches())
    after_import("torch.serialization", _patch_torch)
    after_import("safetensors", _patch_safetensors)


def _add_caches() -> None:
    with suppress(FileNotFoundError):  # The working directory is gone.
        for folder in cache_folders():
            _library.torchmem_overlay_add_cache(bytes(folder))


@contextmanager
def _opening(intent: int) -> Iterator[None]:
    set_intent = _library.torchmem_overlay_set_intent
    outer = set_intent(intent)
    if outer == _CHECKPOINT:
        set_intent(outer)
    try:
        yield
    finally:
        set_intent(outer)


class _AnnouncingOpen:
    """``open``, which alone knows text from binary. Like a builtin, it never becomes a method."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original
        functools.update_wrapper(self, original)
        self.__module__ = "io"

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode in ("r", "rb") or not isinstance(mode, str):
            return self._original(file, mode, *args, **kwargs)
        with _opening(_BINARY if "b" in mode else _TEXT):
            return self._original(file, mode, *args, **kwargs)

    def __reduce__(self) -> str:
        return "open"


def _patch_torch(serialization: ModuleType) -> None:
    original = serialization.save

    @functools.wraps(original)
    def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> Any:
        with _opening(_CHECKPOINT):
            _withhold(f)
            return original(obj, f, *args, **kwargs)

    vars(serialization)["save"] = save


def _withhold(file: Any) -> None:
    try:
        descriptor = int(file.fileno())
    except (AttributeError, OSError, TypeError, ValueError):
        return
    if (result := _library.torchmem_overlay_detach(descriptor)) < 0:
        raise OSError(-result, os.strerror(-result))


def _patch_safetensors(safetensors: ModuleType) -> None:
    original = safetensors.serialize_file

    # It renames its temporary file by a bare system call, which can only work in a real folder.
    @functools.wraps(original)
    def serialize_file(tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        scratch = os.fsdecode(_library.torchmem_overlay_scratch())
        staged = os.path.join(scratch, "tmp", f"{os.urandom(8).hex()}.safetensors")
        os.makedirs(os.path.dirname(staged), exist_ok=True)
        original(tensor_dict, staged, *args, **kwargs)
        with _opening(_CHECKPOINT):
            os.replace(staged, filename)

    vars(safetensors)["serialize_file"] = serialize_file
