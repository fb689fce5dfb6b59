"""Entries and results with chosen figures."""

from pytest_torchmem.baselines.entries import Entry, EntryKey, LayerEntry
from pytest_torchmem.checks.comparison import compare, worst_first
from pytest_torchmem.checks.results import ItemResult, MeasurementResult


def key(test="test_a", measurement="step", device="cpu"):
    return EntryKey(test, measurement, device)


def entry(layers=None, **figures):
    return Entry(figures or {"peak": 1}, layers or {}, {"torch": "2.13.0"})


def layer(class_name="Linear", settings=None, **amounts):
    return LayerEntry(class_name, settings or {}, amounts)


def result(test, before, after, file="test_net.json", notes=(), layers=()):
    findings = worst_first(compare(entry(**before), entry(**after), []))
    measured = MeasurementResult(file, key(test), findings, list(layers), tuple(notes), None)
    return ItemResult(file, None, test, [measured])
