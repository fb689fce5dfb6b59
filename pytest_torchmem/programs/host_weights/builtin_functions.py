"""Puts Python code in front of one of torch's built-in functions, which stays the same object.

TorchScript, Dynamo, FX and ``with torch.device(...)`` know ``torch.zeros`` by its identity, so it
cannot be replaced. A kernel would not do either: it would also get the calls of torch's C++, which
writes through the pointer of what it allocates.
"""

import ctypes
import gc
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeAlias

from pytest_torchmem.torch_compat.modes import never_compile

Interceptor: TypeAlias = Callable[..., Any]
"""Gets the original function, and then the arguments."""

_VARARGS_AND_KEYWORDS = 0x3
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDefinition(ctypes.Structure):
    """CPython's ``PyMethodDef``."""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_void_p),
    )


class _FunctionFields(ctypes.Structure):
    """CPython's ``PyCFunctionObject``, after the header of every object."""

    _fields_ = tuple(
        (name, ctypes.c_void_p) for name in ("definition", "self", "module", "weak", "vectorcall")
    )


class _Receiver(ModuleType):
    """The new ``__self__``. As a module, it leaves the function to be pickled by its name."""

    def __init__(self, interceptor: Interceptor, original: Callable[..., Any]) -> None:
        super().__init__("torch")
        self.interceptor, self.original = interceptor, original
        self.definition = _MethodDefinition()

    @never_compile
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.interceptor(self.original, *args, **kwargs)


def intercept(interceptors: Mapping[Callable[..., Any], Interceptor]) -> None:
    """For the rest of the process."""
    pairs = list(interceptors.items())
    identities = {id(function) for function, _ in pairs}
    tables = [
        one
        for one in gc.get_referrers(*interceptors)
        if type(one) in (set, dict) and not identities.isdisjoint(map(id, one))
    ]
    for function, interceptor in pairs:
        _redirect(function, interceptor)
    # A built-in function's hash follows from the fields that have changed.
    for table in tables:
        entries = list(table.items() if type(table) is dict else table)
        table.clear()
        table.update(entries)


def _redirect(function: Callable[..., Any], interceptor: Interceptor) -> None:
    fields = _FunctionFields.from_address(id(function) + object.__basicsize__)
    old = _MethodDefinition.from_address(fields.definition)
    receiver = _Receiver(interceptor, _new_function(fields.definition, fields.self, fields.module))
    new = receiver.definition
    new.name, new.doc, new.flags = old.name, old.doc, _VARARGS_AND_KEYWORDS
    # CPython calls `function(self, args, kwargs)`, and that is the signature of PyObject_Call.
    new.function = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p).value
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(receiver))
    fields.definition, fields.self, fields.vectorcall = ctypes.addressof(new), id(receiver), None
