"""What a program's process finds out about it, and hands to the command."""

from dataclasses import dataclass
from typing import NamedTuple

from pytest_torchmem.checks.report_details import ReportDetails, SourceWithText


class FirstOutOfMemory(NamedTuple):
    """The request at which a real GPU would have raised ``OutOfMemoryError``."""

    request: SourceWithText
    layer: str | None
    step: str


class Growth(NamedTuple):
    """What ``torchmem fit`` needs to choose the next number."""

    distinct_sizes: int
    """The sum of all the different sizes that were asked for. If it stays, nothing grows."""
    before_backward: int
    """What is alive when backward starts. It grows even while the peak is in the optimizer."""
    largest_number: int | None
    """As predicted from this run and those like it."""


@dataclass(frozen=True)
class Verdict:
    """Whether a program fits its GPU; of several, the fullest. Sizes are in bytes."""

    gpu: str
    device: str
    fits: bool
    needed: int
    """The least usable memory with which torch's allocator grants every request."""
    available: int
    was_followed: bool
    """If not, torch raised ``OutOfMemoryError``, and the program may need more than ``needed``."""
    ended_by_running_out: bool
    out_of_memory: FirstOutOfMemory | None
    smallest_gpu: str | None
    steps: int
    was_stopped: bool
    fullest_step: str
    kinds: dict[str, int]
    """What is alive at the peak. With the rest of ``needed``, which is fragmentation."""
    details: ReportDetails
    growth: Growth
