"""``torchmem log``."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from pytest_torchmem.baselines.directory import why_no_report_at
from pytest_torchmem.cli.baseline_dir import NAME_IT, locate
from pytest_torchmem.cli.output import NO_VERDICT, print_result, say
from pytest_torchmem.figures import IN_BASELINES, parse_figure
from pytest_torchmem.reports.files import cannot_write, shown
from pytest_torchmem.reports.review import log_report
from pytest_torchmem.reports.review.diff_report import entry_label
from pytest_torchmem.reports.review.trends import trends_of
from pytest_torchmem.review.history import EntryHistory, read_history
from pytest_torchmem.review.snapshots import reading


def show_log(
    pattern: str | None, names: Sequence[str], reports: Sequence[Path], named_dir: str | None
) -> int:
    figures = list(map(parse_figure, names))
    if others := [figure for figure in figures if figure not in IN_BASELINES]:
        raise click.UsageError(f"--figure: {others[0]} is not kept in baselines.")
    root, directory = locate(named_dir)
    for path in reports:
        if problem := why_no_report_at(path, directory):
            raise click.UsageError(f"--report: {shown(path)} {problem}")
    with reading(root, directory) as reader:
        head = reader.repository.resolve("HEAD")
        histories, notes = read_history(reader, head.commit)
    if not histories:
        why = " ".join(f"{note[0].upper()}{note[1:]}" for note in notes) or NAME_IT
        raise click.UsageError(f"no commit of this branch has baselines in {directory}. {why}")
    chosen = _chosen(histories, pattern)
    if not (entries := trends_of(chosen, figures)):
        what = f"has {' or '.join(figures)}" if chosen else f"matches {pattern!r}"
        raise click.UsageError(f"no entry {what}.")
    if pattern is None and (removed := len(histories) - len(chosen)):
        notes.append(f"{removed} removed since, which only a PATTERN such as '*' shows")
    log = log_report.BaselineLog(head, entries, notes)
    # Before the table, which a reader such as `head` may cut off.
    statuses = [_write(path, log) for path in reports]
    print_result(log_report.as_text(log))
    return max(statuses, default=0)


def _chosen(histories: list[EntryHistory], pattern: str | None) -> list[EntryHistory]:
    if pattern is None:
        return [one for one in histories if not one.removed_in] or histories
    # Not fnmatch, since brackets are a part of many ids.
    wanted = re.escape(pattern.removeprefix("./")).replace(r"\*", ".*").replace(r"\?", ".")
    return [
        one
        for one in histories
        for texts in [(entry_label(one.test_id, one.place), one.place.file)]
        if any(re.search(wanted, text, re.DOTALL | re.IGNORECASE) for text in texts)
    ]


def _write(path: Path, log: log_report.BaselineLog) -> int:
    data = log_report.RENDER_BY_SUFFIX[path.suffix.lower()](log).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        say(f"error: --report: {cannot_write(path, error)}")
        return NO_VERDICT
    say(f"wrote a report to {shown(path)}")
    return 0
