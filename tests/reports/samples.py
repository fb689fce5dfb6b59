"""Reports of chosen measurements, made the way that a run makes them."""

import dataclasses
from html.parser import HTMLParser

from pytest_torchmem.baselines.entries import EntryKey, entry_of
from pytest_torchmem.checks.budgets import Budget
from pytest_torchmem.checks.comparison import Comparison, check_budgets, compare, worst_first
from pytest_torchmem.checks.report_details import details_of
from pytest_torchmem.checks.results import BaselineChanges, ItemResult, result_of
from pytest_torchmem.figures import Layer
from pytest_torchmem.measurement import Measurement, Source, TimelinePoint
from pytest_torchmem.multiprocess.serialization import decode, encode
from pytest_torchmem.notes import Note
from pytest_torchmem.reports.contents import Report


def blank(kind, **known):
    return kind(
        **{field.name: None for field in dataclasses.fields(kind) if not field.kw_only} | known
    )


def layer(class_name, peak):
    return blank(Layer, class_name=class_name, settings={}, peak=peak)


def measurement(kib, *, layers=("fc",), device="cpu", notes=(), name="step", filename=None):
    """Each layer holds ``kib`` KiB of activations at the peak."""
    size = kib * 1024
    peak = size * len(layers)
    return blank(
        Measurement,
        name=name,
        device=device,
        peak=peak,
        notes=tuple(Note(text, "sample") for text in notes),
        layers={"": layer("Net", peak)} | {n: layer("Linear", size) for n in layers},
        sources={"peak": [Source(size, 1, f"op{i}", n, filename, 1) for i, n in enumerate(layers)]},
        _timeline=(
            TimelinePoint(0, "forward", (0,) * 7),
            TimelinePoint(peak, "backward", (0, 0, 0, 0, 0, peak, 0)),
        ),
    )


def result(test, before, after, *, budget=None, **keywords):
    """The test's peak went from ``before`` to ``after`` KiB a layer."""
    now = measurement(after, **keywords)
    entry = entry_of(now, automatic=False)
    baseline = entry_of(measurement(before, **keywords), automatic=False)
    budgets = [Budget("peak", budget * 1024, False)] if budget else []
    findings = worst_first(check_budgets(budgets, now) + compare(baseline, entry, []))
    comparison, key = (
        Comparison(now, entry, baseline, findings, now.notes),
        EntryKey(test, now.name, now.device),
    )
    details = details_of(comparison, budgets)
    measured = result_of(comparison, "test_net.json", key, details)
    return decode(
        encode(ItemResult("test_net.json", "test_net.py", test, [measured], [], "")), ItemResult
    )


def report(*results, errors=()):
    for one in results:
        one.passed = not one.measurements[0].findings[0].status.is_bad
    failed = sum(not one.passed for one in results)
    changes = BaselineChanges("baselines", False, False, False, errors=list(errors))
    return Report(results, changes, passed=not (failed or errors), failures=failed)


class Page(HTMLParser):
    """``elements`` has each start tag with its attributes; ``texts``, each text with its tag."""

    def __init__(self, source):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(source.replace("<wbr>", ""))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.texts.append((self.elements[-1][0], data.strip()))

    def texts_in(self, *tags):
        return [text for tag, text in self.texts if tag in tags]
