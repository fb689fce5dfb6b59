"""Results as JSON, by field name, on their way from an xdist worker to the controller."""

from json import dumps, loads  # By name, so that a test which mocks json does not affect us.
from typing import TypeVar

from cattrs.cols import (
    is_namedtuple,
    namedtuple_dict_structure_factory,
    namedtuple_dict_unstructure_factory,
)
from cattrs.preconf.json import make_converter

from pytest_torchmem.notes import Note

_Value = TypeVar("_Value")

_CONVERTER = make_converter()
_CONVERTER.register_structure_hook_factory(is_namedtuple, namedtuple_dict_structure_factory)
_CONVERTER.register_unstructure_hook_factory(is_namedtuple, namedtuple_dict_unstructure_factory)
_CONVERTER.register_structure_hook(Note, lambda fields, kind: Note(**fields))
_CONVERTER.register_unstructure_hook(Note, lambda note: {"message": note, "code": note.code})


def encode(value: object) -> str:
    return dumps(_CONVERTER.unstructure(value))


def decode(text: str, kind: type[_Value]) -> _Value:
    return _CONVERTER.structure(loads(text), kind)
