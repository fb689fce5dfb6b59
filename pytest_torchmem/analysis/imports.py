"""Leaves out what an import inside the block does, since only the first test to need it would pay.

An import that calls a module or runs a backward pass is a script, and is what the block measures.
"""

from collections.abc import Iterator, Sequence

from pytest_torchmem import notes
from pytest_torchmem.events import Allocate, End, Enter, Event, Leave, Operator, Read, Scope
from pytest_torchmem.text.units import BYTES


def without_imports(chunk: Sequence[Event]) -> Iterator[Event]:
    """The recorder ends no chunk inside an import that is to be left out."""
    waiting: list[Event] = []
    for event in chunk:
        if type(event) is Enter and event.scope is not Scope.FLOP_RULE:
            yield from waiting
            waiting = [event] if event.scope is Scope.IMPORT else []
            if not waiting:
                yield event
        elif not waiting:
            yield event
        elif type(event) is Leave and event.scope is Scope.IMPORT:
            yield from _without_work([*waiting, event])
            waiting = []
        else:
            waiting.append(event)
    yield from waiting


def _without_work(imported: Sequence[Event]) -> Iterator[Event]:
    yield from (event for event in imported if type(event) not in (Allocate, Operator, End, Read))
    size = sum(event.size for event in imported if type(event) is Allocate)
    if size > notes.WORTH_A_NOTE and type(start := imported[0]) is Enter:
        effect = f"allocated {BYTES.format(size)} of tensors. The figures leave them out"
        yield notes.LAZY_IMPORT.format(module=start.module, effect=effect)
