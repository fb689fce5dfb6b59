"""Chooses the numbers that ``torchmem fit`` tries, from how memory grew in the runs so far."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from math import isqrt

from pytest_torchmem.programs.verdict import Verdict

LARGEST = 2**48
_FIRST_JUMP, _JUMP, _LONGEST_GUESS = 8, 16, 64
_FLAT_SPAN = 256
"""Memory that is the same for a number and for this many times it does not grow."""
_MOST_FAILURES = 4
_GUESSED_RUNS = 7
"""After these, guessing has not worked, and every other run halves the interval."""


class SearchEnd(Enum):
    """Why there is no further number to try."""

    FOUND = auto()
    NOTHING_FITS = auto()
    NO_GROWTH = auto()
    PROGRAM_FAILED = auto()


class Search:
    """Only runs decide the answer: predictions merely choose them."""

    def __init__(self) -> None:
        self.verdicts: dict[int, Verdict] = {}
        self.failed: list[int] = []
        """The numbers with which the program failed before it had run out of memory."""

    @property
    def too_large(self) -> int | None:
        return min((n for n, verdict in self.verdicts.items() if not verdict.fits), default=None)

    @property
    def fitting(self) -> int:
        """The largest number seen to fit, under any that does not. 0 if there is none."""
        under = self.too_large or LARGEST + 1
        return max((n for n in self.verdicts if n < under), default=0)

    @property
    def failing(self) -> int | None:
        """The number whose failure stands in the way."""
        between = range(self.fitting + 1, self.too_large or LARGEST + 1)
        return min((n for n in self.failed if n in between), default=None)

    @property
    def flat_from(self) -> int:
        """The smallest number with which the program asked for the sizes that `fitting` did."""
        sizes = self.verdicts[self.fitting].growth.distinct_sizes
        return min(n for n, one in self.verdicts.items() if one.growth.distinct_sizes == sizes)

    def next(self) -> int | SearchEnd:
        fitting, too_large, failing = self.fitting, self.too_large, self.failing
        if not fitting:
            if too_large:
                return SearchEnd.NOTHING_FITS
            # Batch norm refuses a batch of one.
            return len(self.failed) + 1 if len(self.failed) < 2 else SearchEnd.PROGRAM_FAILED
        if too_large == fitting + 1:
            return SearchEnd.FOUND
        if failing:
            # Our own jump may have gone beyond the data set, or the model's longest sequence.
            guess = self._guess() or failing
            failures = sum(number > fitting for number in self.failed)
            is_hopeless = failures >= (2 if guess >= failing else _MOST_FAILURES)
            if failing == fitting + 1 or is_hopeless:
                return SearchEnd.PROGRAM_FAILED
            return max(guess if guess < failing else isqrt(fitting * failing), fitting + 1)
        if too_large is None:
            if fitting >= min(self.flat_from * _FLAT_SPAN, LARGEST):
                return SearchEnd.NO_GROWTH
            jump = _FIRST_JUMP if len(self.verdicts) == 1 else _JUMP
            return min(max(self._guess() or fitting * jump, fitting + 1), LARGEST)
        runs = len(self.verdicts)
        halves = runs >= _GUESSED_RUNS and (runs - _GUESSED_RUNS) % 2
        guess = (fitting + too_large) // 2 if halves else self._guess() or 0
        return min(max(guess, fitting + 1), too_large - 1)

    def _guess(self) -> int | None:
        """The largest number that will fit."""
        fitting, too_large = self.fitting, self.too_large
        predicted = next(reversed(self.verdicts.values())).growth.largest_number
        if predicted is not None:
            return max(predicted, fitting)
        if too_large:
            return self._crossing([fitting, too_large], lambda one: one.needed)
        if len(last := sorted(self.verdicts)[-2:]) < 2 or self.flat_from < fitting:
            return None
        by_need = self._crossing(last, lambda one: one.needed)
        by_activations = self._crossing(last, lambda one: one.growth.before_backward)
        guesses = [guess for guess in (by_need, by_activations) if guess is not None]
        return min([*guesses, fitting * _LONGEST_GUESS])

    def _crossing(self, numbers: Sequence[int], size: Callable[[Verdict], int]) -> int | None:
        """Where the line through two runs' sizes reaches what the GPU has."""
        low, high = numbers
        first, second = self.verdicts[low], self.verdicts[high]
        if (rise := size(second) - size(first)) <= 0:
            return None
        return low + (first.available - size(first)) * (high - low) // rise
