"""Recognizes the tests and reports that concern this plugin, without loading the rest of it."""

import pytest

REPORT_ATTRIBUTE = "torchmem_result"
"""The attribute of a test's report that carries its encoded `ItemResult`."""
AGAINST_PLUGIN = "torchmem-against"
"""The name of the `AgainstPlugin`, which only a run with its flag imports."""


def uses_torchmem(item: pytest.Item) -> bool:
    return "torchmem" in getattr(item, "fixturenames", ()) or count_markers(item) > 0


def count_markers(item: pytest.Item) -> int:
    return sum(mark.name in ("memory_budget", "torchmem") for mark in item.iter_markers())
