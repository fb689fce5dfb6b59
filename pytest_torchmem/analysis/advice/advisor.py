"""Works out a measurement's advice when it is first asked for."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_torchmem.analysis.advice.kept_events import RecordedStep
from pytest_torchmem.events import LayerSeen
from pytest_torchmem.measurement import Advice
from pytest_torchmem.notes import Note

UNAVAILABLE = "unavailable"
"""The code of the one entry that says why there is no advice."""


class AdviceInput(NamedTuple):
    recorded: RecordedStep
    device: str
    names: Mapping[int, str]
    layers: Mapping[int, LayerSeen]
    notes: tuple[Note, ...]


@dataclass(init=False, eq=False)
class Advisor:
    """Holds a step's events until it is called, and from then on only the advice.

    It is a dataclass without fields, so that ``asdict`` of a measurement has only plain values.
    """

    def __init__(self, known: AdviceInput | tuple[Advice, ...] | bytes) -> None:
        self._known = known

    def __call__(self) -> tuple[Advice, ...]:
        known = pickle.loads(self._known) if isinstance(self._known, bytes) else self._known
        advice = self._known = _advice_or_reason(known) if isinstance(known, AdviceInput) else known
        return advice

    def __deepcopy__(self, memo: object) -> "Advisor":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """The other process gets the events as bytes, which it unpacks only if it is asked."""
        if not isinstance(self._known, AdviceInput):
            return Advisor, (self._known,)
        try:
            return Advisor, (pickle.dumps(self._known),)
        except Exception:  # An operator's arguments may be anything.
            return Advisor, (self(),)


def _advice_or_reason(given: AdviceInput) -> tuple[Advice, ...]:
    if given.recorded.slices is None:
        reason = (
            f"the step has more than {given.recorded.limit:,} events, which is too many to keep. "
            "Measure a shorter block, such as one step of the loop."
        )
    else:
        # Not before it is needed: a passing test does not even load the code.
        from pytest_torchmem.analysis.advice.kinds import all_advice

        try:
            return all_advice(*given)
        except Exception as error:  # It is added to failures, and must not take their place.
            reason = f"working it out failed with {error!r}, which is a bug in pytest-torchmem."
    return (Advice(UNAVAILABLE, 0, f"There is no advice: {reason}"),)
