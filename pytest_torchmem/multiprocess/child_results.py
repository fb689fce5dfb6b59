"""Carries the measurements of a test's child processes to the test.

The environment names a directory, which exists only while a test collects. The name stays the same
for the whole run, because a fork server or a fixture's workers keep the environment they got.
"""

import dataclasses
import itertools
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from json import dumps, loads

# Imported by name, so that a test which mocks them does not affect us.
from os import getpid, listdir, mkdir, replace, rmdir, unlink
from pathlib import Path
from secrets import token_hex
from tempfile import gettempdir
from time import monotonic_ns
from typing import NamedTuple

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.measurement import Measurement, MeasureOptions, without_advice
from pytest_torchmem.multiprocess.ranks import Rank, rank_in_group, with_rank

ENVIRONMENT_VARIABLE = "PYTEST_TORCHMEM_CHILD_RESULTS"
_COMPLETE, _OPTIONS = ".pickle", "options.json"
_UNNAMED = "step"


class ChildResult(NamedTuple):
    process: int
    rank: Rank | None
    measurement: Measurement


def _parents_directory() -> str:
    owner, _, directory = os.environ.get(ENVIRONMENT_VARIABLE, "").partition(":")
    return "" if owner == str(getpid()) else directory


def parents_options() -> MeasureOptions | None:
    """How to measure, if this process is the child of a test that is collecting."""
    with suppress(FileNotFoundError):
        if directory := _parents_directory():
            return MeasureOptions(**loads(Path(directory, _OPTIONS).read_bytes()))
    return None


def send_to_parent(measurement: Measurement) -> None:
    """Does nothing unless this process is the child of a test that is collecting."""
    if directory := _parents_directory():
        path = Path(directory, f"{monotonic_ns():020}-{getpid()}")
        if not (parents_options() or MeasureOptions()).sends_advice:
            measurement = without_advice(measurement)
        with suppress(FileNotFoundError):
            path.write_bytes(pickle.dumps(ChildResult(getpid(), rank_in_group(), measurement)))
            replace(path, f"{path}{_COMPLETE}")


class ChildResults:
    """The test's end of the directory."""

    def __init__(self) -> None:
        self._directory = Path(gettempdir(), f"torchmem-{token_hex(8)}")
        self.address = f"{getpid()}:{self._directory}"
        """The value of `ENVIRONMENT_VARIABLE` that leads here."""

    @contextmanager
    def collecting(self, results: list[ChildResult], options: MeasureOptions) -> Iterator[None]:
        """Fills the list when the block ends, in the order of sending."""
        try:
            # Fails if it exists: only what this user wrote may be unpickled.
            mkdir(self._directory, 0o700)
            if any(options):
                (self._directory / _OPTIONS).write_text(dumps(options._asdict()))
        except OSError as error:
            raise MeasurementError(f"cannot make a temporary directory: {error}") from None
        try:
            yield
        finally:
            # Moved first, so that a child which is still running cannot add to it.
            closed = Path(f"{self._directory}-{token_hex(4)}")
            with suppress(FileNotFoundError):
                replace(self._directory, closed)
                for name in sorted(listdir(closed)):
                    # With pytest-forked, the test itself is a child of the directory's owner.
                    if name.endswith(_COMPLETE) and not name.endswith(f"-{getpid()}{_COMPLETE}"):
                        results.append(pickle.loads((closed / name).read_bytes()))
                    unlink(closed / name)
                rmdir(closed)


def measurements_in(results: Iterable[ChildResult]) -> list[Measurement]:
    """Gives each a name of its own for its baseline. They are ordered by rank, then as made."""
    named: dict[str, ChildResult] = {}
    for result in sorted(results, key=lambda result: result.rank or Rank(-1, 0)):
        name = _name_of(result, result.measurement.name)
        if name in named:
            if result.rank is None and named[name].process != result.process:
                raise MeasurementError(
                    f"several child processes made a measurement named {result.measurement.name!r}."
                    " Give each a name of its own, or end the block before destroy_process_group()."
                )
            if result.measurement.name != _UNNAMED:
                raise MeasurementError(f"this test already has a measurement named {name!r}.")
            numbered = (_name_of(result, f"{_UNNAMED}-{n}") for n in itertools.count(2))
            name = next(other for other in numbered if other not in named)
        named[name] = result
    return [dataclasses.replace(result.measurement, name=name) for name, result in named.items()]


def _name_of(result: ChildResult, name: str) -> str:
    return with_rank(result.rank, name) if result.rank else f"{name} (child)"
