"""The HTML report: one page with no script, which asks the network for nothing."""

from collections.abc import Iterator
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pytest_torchmem.baselines.entries import environment
from pytest_torchmem.checks.comparison import Finding, Status
from pytest_torchmem.figures import FIGURES, unit_of
from pytest_torchmem.notes import with_code
from pytest_torchmem.reports import breakdowns
from pytest_torchmem.reports.chart import Chart
from pytest_torchmem.reports.contents import Report, ReportRecord
from pytest_torchmem.reports.wording import STATUS_WORDS, cells_of, change_text
from pytest_torchmem.text.tables import printable
from pytest_torchmem.text.units import BYTES


def render(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader("pytest_torchmem.reports"),
        autoescape=True,
        finalize=_escape_unprintable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(bytes=BYTES.format, words=STATUS_WORDS.__getitem__)
    templates.filters.update(css_class=_css_class, with_code=with_code)
    templates.globals.update(
        breakdowns=breakdowns, cells_of=cells_of, Chart=Chart, figure_rows=_figure_rows
    )
    groups = [(status, list(run)) for status, run in groupby(report.records, lambda r: r.status)]
    return templates.get_template("page.html").render(
        report=report, groups=groups, environment=environment()
    )


def _escape_unprintable(value: object) -> object:
    """Users' text may hold control characters, or lone surrogates that UTF-8 cannot encode."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _css_class(status: Status) -> str:
    return "bad" if status.is_bad else {Status.IMPROVED: "good", Status.NEW: "new"}.get(status, "")


def _figure_rows(record: ReportRecord) -> Iterator[tuple[str, str, str, list[str]]]:
    """For each figure: its name, its CSS class, its exact amount, and its cells."""
    details = record.details
    worst = {found.figure: found.status for found in reversed(record.findings)}
    for figure in FIGURES:
        unit, now = unit_of(figure), details.figures.get(figure)
        before, limit = (details.baseline or {}).get(figure), details.budgets.get(figure)
        if now or before or limit is not None or figure in worst:
            amounts = ["" if n is None else unit.format(n) for n in (limit, before, now)]
            change = change_text(Finding(Status.UNCHANGED, figure, before, now))
            exactly = "" if now is None else unit.format_exactly(now)
            status = worst.get(figure, Status.UNCHANGED)
            yield figure, _css_class(status), exactly, [*amounts, change]
