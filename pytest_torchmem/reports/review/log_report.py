"""``torchmem log``, as text, Markdown, JSON or HTML."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from pytest_torchmem.figures import unit_of
from pytest_torchmem.git.repository import Revision
from pytest_torchmem.reports.markdown_text import backticks_for
from pytest_torchmem.reports.review.trends import ALIGN, HEADERS, EntryTrends, Trend
from pytest_torchmem.text.tables import printable, table

_VERSION = 1
_MOST_DOTS = 60


class BaselineLog(NamedTuple):
    """All that ``torchmem log`` says."""

    head: Revision
    entries: Sequence[EntryTrends]
    notes: Sequence[str]

    @property
    def counts(self) -> str:
        changed = sum(one.has_changed for one in self.entries)
        noun = "entry" if len(self.entries) == 1 else "entries"
        return f"{changed} of {len(self.entries)} {noun} changed"


class StepChart:
    """A figure holds from one commit to the next. Places are in percent, from the top left."""

    def __init__(self, trend: Trend) -> None:
        amounts, unit = [point.amount for point in trend.points], unit_of(trend.figures[0])
        # From zero, so that the slope shows how large the change is.
        top, width = max(*amounts, 1), 100 / len(amounts)
        heights = [round(100 - 100 * amount / top, 2) for amount in amounts]
        steps = [f"V{y}H{(index + 1) * width:.2f}" for index, y in enumerate(heights)]
        self.line = f"M0,{heights[0]}{''.join(steps)}"
        self.area = f"{self.line}V100H0Z"
        self.start = heights[0]
        self.ticks = [unit.format(top), unit.format(top // 2), "0"]
        places = [round((index + 0.5) * width, 2) for index in range(len(amounts))]
        dots = zip(places, heights, trend.rows(), strict=True)
        self.dots = list(dots) if len(amounts) <= _MOST_DOTS else []


def as_text(log: BaselineLog) -> str:
    return f"Up to {printable(str(log.head))}: {log.counts}\n\n{_tables(log)}\n"


def as_markdown(log: BaselineLog) -> str:
    fence = backticks_for(text := _tables(log), 3)
    return f"## torchmem: {log.counts}\n\n{fence}text\n{text}\n{fence}\n"


def as_json(log: BaselineLog) -> str:
    entries = [
        {
            "test": history.test_id,
            "name": history.place.key.measurement,
            "device": history.place.key.device,
            "removed_in": history.removed_in and history.removed_in.id,
            "conflict": history.conflict,
            "figures": {
                figure: [
                    {"commit": id_, "date": date, "subject": subject, "amount": n, "degree": degree}
                    for (id_, date, subject), n, degree in points
                ]
                for figure, points in history.figures.items()
            },
        }
        for history, _ in log.entries
    ]
    document = {"torchmem_log": _VERSION, "commit": log.head.commit, "entries": entries}
    return json.dumps(document | {"notes": log.notes}, indent=1) + "\n"


def as_html(log: BaselineLog) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("pytest_torchmem.reports"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("log.html").render(log=log, headers=HEADERS, Chart=StepChart)


RENDER_BY_SUFFIX = {".md": as_markdown, ".json": as_json, ".html": as_html}


def _tables(log: BaselineLog) -> str:
    paragraphs, steady = [], []
    for entry in log.entries:
        title = entry.label + f" ({entry.state})" * bool(entry.state)
        if not entry.has_changed:
            steady += [f"  {title}: {trend.name} {trend.summary}" for trend in entry.trends]
            continue
        paragraphs.append(lines := [title])
        for trend in entry.trends:
            lines.append(f"  {trend.name}: {trend.summary}")
            lines += (f"    {line}" for line in table(trend.rows(), ALIGN, HEADERS))
    paragraphs += [["never changed", *steady]] * bool(steady)
    paragraphs.append([f"note: {note}" for note in log.notes])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines)
