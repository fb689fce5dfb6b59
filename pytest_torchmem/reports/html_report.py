"""The HTML report: one page with no script, which asks the network for nothing."""

import re
from collections.abc import Iterator, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pytest_torchmem.baselines.entries import environment
from pytest_torchmem.checks.comparison import Status
from pytest_torchmem.figures import parts_of, unit_of
from pytest_torchmem.measurement import BANDS
from pytest_torchmem.notes import with_code
from pytest_torchmem.reports import html_overview, html_tables
from pytest_torchmem.reports.breakdowns import edit_lines
from pytest_torchmem.reports.chart import Chart
from pytest_torchmem.reports.contents import Report, ReportRecord
from pytest_torchmem.reports.curve_chart import curve_charts
from pytest_torchmem.reports.wording import STATUS_WORDS
from pytest_torchmem.text.tables import listed, printable
from pytest_torchmem.text.units import BYTES

_ROOM_FOR_DETAILS = 4_000_000
"""Characters. Measurements further down the page have no charts, layers or lines."""
_LONGEST_WORD = 34
"""Characters that fit the narrowest column on a phone."""
_AFTER_PUNCTUATION = re.compile(r"(?<=[.,:/\\(\[=])(?![\d.:=)\]]|$)")
_AFTER_UNDERSCORE = re.compile(r"(?<=[^_]_)(?!_)")


def render(report: Report) -> str:
    templates, groups = _templates(), html_overview.groups_of(report.records)
    records = [record for group in groups for record in group.records]
    bodies = _bodies(templates, records, is_program=bool(report.headline))
    return templates.get_template("page.html").render(
        report=report,
        groups=groups,
        bodies=dict(zip(map(id, records), bodies, strict=True)),
        id=id,
        opened=_the_one_to_open(records),
        lower_bounds={f"virtual:{run['gpu']}" for run in report.runs if not run.get("followed")},
        environment=environment(),
    )


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("pytest_torchmem.reports"),
        autoescape=True,
        finalize=_escape_unprintable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(bytes=BYTES.format, words=STATUS_WORDS.__getitem__, listed=listed)
    templates.filters.update(css_class=_css_class, with_code=with_code, breakable=_breakable)
    templates.filters.update(with_code_spans=_with_code_spans)
    templates.globals.update(overview=html_overview, tables=html_tables, edit_lines=edit_lines)
    templates.globals.update(Chart=Chart, curve_charts=curve_charts, bands=BANDS)
    templates.globals.update(unit_of=unit_of, parts_of=parts_of)
    return templates


def _bodies(
    templates: Environment, records: Sequence[ReportRecord], *, is_program: bool
) -> Iterator[Markup]:
    """What each measurement opens to."""
    template, room = templates.get_template("measurement.html"), _ROOM_FOR_DETAILS
    for number, record in enumerate(records):
        body = template.render(
            record=record, number=number, in_full=room > 0, is_program=is_program
        )
        room -= len(body)
        yield Markup(body)


def _the_one_to_open(records: Sequence[ReportRecord]) -> ReportRecord | None:
    """Of several, an open one would push the others off the screen."""
    candidates = [record for record in records if record.status.is_bad] or records
    return candidates[0] if len(candidates) == 1 else None


def _escape_unprintable(value: object) -> object:
    """Users' text may hold control characters, or lone surrogates that UTF-8 cannot encode."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _css_class(status: Status) -> str:
    return "bad" if status.is_bad else {Status.IMPROVED: "good", Status.NEW: "new"}.get(status, "")


def _with_code_spans(text: str) -> Markup:
    """Advice quotes code in backticks."""
    parts = map(_breakable, re.split("`([^`]+)`", printable(text)))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if i % 2 else part for i, part in enumerate(parts)
    )


def _breakable(text: str) -> str:
    """A browser breaks lines only at spaces, and code or a path can go a long way without one."""
    words = printable(text).split(" ")
    if max(map(len, words)) <= _LONGEST_WORD:
        return text
    return Markup(" ").join(Markup("<wbr>").join(_pieces_of(word)) for word in words)


def _pieces_of(word: str) -> list[str]:
    pieces = [word]
    for boundary in (_AFTER_PUNCTUATION, _AFTER_UNDERSCORE):
        pieces = [
            part
            for piece in pieces
            for part in (boundary.split(piece) if len(piece) > _LONGEST_WORD else [piece])
        ]
    return pieces
