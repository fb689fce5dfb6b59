"""Command-line and ini options."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import pytest

from pytest_torchmem.errors import SettingError

if TYPE_CHECKING:
    from pytest_torchmem.checks.tolerances import Tolerances

# From 9.2 on, pytest can take a bare 0.05 from the strictly typed [tool.pytest] table.
_TOLERANCE_TYPE: Any = str | float | int if pytest.version_tuple[:2] >= (9, 2) else "string"
_Parsed = TypeVar("_Parsed")

RENDERERS = {".md": "markdown_report", ".json": "json_report", ".html": "html_report"}
"""For each suffix of a report, its module in ``reports``."""


class Options(NamedTuple):
    """The flags and ini options of a run, parsed."""

    compare: bool
    update: bool
    prune: bool
    strict: bool
    measure_all: bool
    baseline_dir: Path
    tolerances: "tuple[Tolerances, ...]"
    """The flag's, then the ini file's."""
    reports: tuple[Path, ...]
    note_actions: dict[str, str]
    """By code."""

    @property
    def needs_timelines(self) -> bool:
        return any(path.suffix.lower() == ".html" for path in self.reports)


OPTIONS = pytest.StashKey[Options]()


def pytest_addoption(parser: pytest.Parser) -> None:
    tolerance = "how far a figure may move: '5%', '1 MiB' or '2%, flops=0' (default: 1%)"
    directory = "where baselines are kept (default: baselines, under the root directory)"
    notes = (
        "fail on notes or hide them, by code: 'error:all, ignore:predicted'; the last match wins"
    )
    group = parser.getgroup("torchmem", "memory and FLOP regressions in PyTorch code")
    group.addoption(
        "--torchmem",
        action="store_true",
        help="compare measurements with their baselines, and print a summary",
    )
    group.addoption(
        "--torchmem-update",
        action="store_true",
        help="record baselines that are new or have moved beyond tolerance",
    )
    group.addoption(
        "--torchmem-prune",
        action="store_true",
        help="delete baselines whose test or measurement is certainly gone",
    )
    group.addoption(
        "--torchmem-strict",
        action="store_true",
        help="also fail if baselines are absent or stale, or an improvement is not recorded",
    )
    group.addoption(
        "--torchmem-all",
        action="store_true",
        help="measure every test that allocates a tensor, marked or not",
    )
    group.addoption(
        "--torchmem-report",
        action="append",
        metavar="PATH",
        help="write a report, as .md, .json or .html by the suffix; may be repeated",
    )
    group.addoption("--torchmem-tolerance", metavar="TOLERANCE", help=tolerance.replace("%", "%%"))
    group.addoption("--torchmem-baseline-dir", metavar="DIR", help=directory)
    group.addoption("--torchmem-notes", action="append", metavar="ACTION:CODE", help=notes)
    parser.addini("torchmem_notes", notes, type="linelist")
    parser.addini("torchmem_tolerance", tolerance, type=_TOLERANCE_TYPE, default=None)
    parser.addini("torchmem_baseline_dir", directory, default=None)


def read_options(config: pytest.Config) -> Options:
    tolerances = []
    for where, value in (
        ("--torchmem-tolerance", config.option.torchmem_tolerance),
        ("torchmem_tolerance", _ini(config, "torchmem_tolerance")),
    ):
        if value is not None:
            # Only now, as this would be half of what an unused plugin imports.
            from pytest_torchmem.checks.tolerances import parse_tolerances

            tolerances.append(_parse(where, parse_tolerances, value))

    actions: dict[str, str] = {}
    for where, value in (
        ("torchmem_notes", _ini(config, "torchmem_notes", "a list of strings")),
        ("--torchmem-notes", config.option.torchmem_notes),
    ):
        if value:
            from pytest_torchmem.checks.note_actions import parse_note_actions

            actions |= _parse(where, parse_note_actions, value)

    if config.option.torchmem_baseline_dir:
        base, directory = config.invocation_params.dir, config.option.torchmem_baseline_dir
    else:
        base, directory = config.rootpath, _configured_directory(config)
    baseline_dir = _path(base, directory)
    reports = _report_paths(config, baseline_dir)

    update, prune, strict, measure_all = (
        config.getoption(f"torchmem_{name}") for name in ("update", "prune", "strict", "all")
    )
    compare = config.option.torchmem or update or prune or strict or measure_all or bool(reports)
    if compare and baseline_dir.exists() and not baseline_dir.is_dir():
        raise pytest.UsageError(f"the baseline directory {baseline_dir} is a file.")
    return Options(
        compare,
        update,
        prune,
        strict,
        measure_all,
        baseline_dir,
        tuple(tolerances),
        reports,
        actions,
    )


def _parse(where: str, parse: Callable[[Any], _Parsed], value: object) -> _Parsed:
    try:
        return parse(value)
    except SettingError as error:
        raise pytest.UsageError(f"{where}: {error}") from None


def _configured_directory(config: pytest.Config) -> str:
    """A directory that is misread has no baselines, and then every measurement passes as new."""
    text: str = _ini(config, "torchmem_baseline_dir") or "baselines"
    if re.search(r"""^\s*["']|\s[#;]""", text):
        raise pytest.UsageError(
            f"torchmem_baseline_dir: the quotes or the comment in {text!r} would be part of the "
            "directory's name. Write only the path."
        )
    # The file is shared between Windows and other systems.
    return text.replace("\\", "/")


def _report_paths(config: pytest.Config, baseline_dir: Path) -> tuple[Path, ...]:
    paths = []
    for text in config.option.torchmem_report or ():
        paths.append(path := _path(config.invocation_params.dir, text))
        suffix = path.suffix.lower()
        if suffix not in RENDERERS:
            raise pytest.UsageError(
                f"--torchmem-report: {text!r} names no format. End it in .md, .json or .html."
            )
        if suffix == ".json" and path.is_relative_to(baseline_dir):
            raise pytest.UsageError(
                f"--torchmem-report: {text!r} is in the baseline directory, where it could "
                "replace a baseline or be taken for one."
            )
    return tuple(dict.fromkeys(paths))


def _path(base: Path, text: str) -> Path:
    return Path(os.path.normpath(base / os.path.expanduser(text.strip())))


def _ini(config: pytest.Config, name: str, form: str = "one quoted text") -> Any:
    try:
        return config.getini(name)
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{error}. Write {name} as {form}.") from None
