"""Command-line and ini options."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import pytest

from pytest_torchmem.baselines.directory import configured_directory, typed_path, why_no_report_at
from pytest_torchmem.errors import SettingError
from pytest_torchmem.multiprocess.ranks import launched_rank, plays_first_rank
from pytest_torchmem.reports.formats import RENDERERS, names_no_format

if TYPE_CHECKING:
    from pytest_torchmem.checks.tolerances import Tolerances

# From 9.2 on, pytest can take a bare 0.05 from the strictly typed [tool.pytest] table.
_NUMBER_TYPE: Any = str | float | int if pytest.version_tuple[:2] >= (9, 2) else "string"
_Parsed = TypeVar("_Parsed")
_MAX_REPEATS = 1000

_SWITCHES = {
    "--torchmem": "compare measurements with their baselines, and print a summary",
    "--torchmem-update": "record baselines that are new or have moved beyond tolerance",
    "--torchmem-prune": "delete baselines whose test file or measurement is gone",
    "--torchmem-prune-uncollected": "also delete those of tests that their file does not have here",
    "--torchmem-strict": "also fail on absent or stale baselines, and on unrecorded improvements",
    "--torchmem-all": "measure every test that allocates a tensor, marked or not",
}
_VIRTUAL_GPU = {
    "torchmem_gpu": ("NAME", "run CUDA code on a virtual GPU: 'a100-80gb', '4x h100' or 'none'"),
    "torchmem_world_size": ("N", "play rank 0 of N ranks on it, as under torchrun, or 'none'"),
    "torchmem_value_limit": (
        "SIZE",
        "its tensors up to this size hold true values (default: 2 MiB)",
    ),
}


class Options(NamedTuple):
    """The flags and ini options of a run, parsed."""

    compare: bool
    update: bool
    prune: bool
    prune_uncollected: bool
    strict: bool
    measure_all: bool
    repeat: int
    baseline_dir: Path
    tolerances: "list[Tolerances]"
    """The flag's, then the ini file's."""
    reports: tuple[Path, ...]
    note_actions: dict[str, str]
    """``error``, ``ignore`` or ``default``, by the code of the note."""
    against: str | None = None
    """The revision whose baselines the summary and the reports show."""

    @property
    def needs_timelines(self) -> bool:
        return any(path.suffix.lower() == ".html" for path in self.reports)


OPTIONS = pytest.StashKey[Options]()


def pytest_addoption(parser: pytest.Parser) -> None:
    tolerance = "how far a figure may move: '5%', '1 MiB' or '2%, flops=0' (default: 1%)"
    directory = "where baselines are kept (default: baselines, under the root directory)"
    notes = "fail on notes or hide them by code: 'error:all, ignore:inductor'; the last match wins"
    report = "write a report, as .md, .json or .html by the suffix; may be repeated"
    repeat = "run each measured test N times; an update then records how its figures vary"
    against = "show each measurement beside its baseline at this git revision, such as origin/main"
    group = parser.getgroup("torchmem", "memory and FLOP regressions in PyTorch code")
    for flag, text in _SWITCHES.items():
        group.addoption(flag, action="store_true", help=text)
    group.addoption("--torchmem-repeat", metavar="N", help=repeat)
    group.addoption("--torchmem-report", action="append", metavar="PATH", help=report)
    group.addoption("--torchmem-against", metavar="REV", help=against)
    group.addoption("--torchmem-tolerance", metavar="TOLERANCE", help=tolerance.replace("%", "%%"))
    group.addoption("--torchmem-baseline-dir", metavar="DIR", help=directory)
    group.addoption("--torchmem-notes", action="append", metavar="ACTION:CODE", help=notes)
    for name, (metavar, text) in _VIRTUAL_GPU.items():
        group.addoption(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
        kind: Any = _NUMBER_TYPE if name == "torchmem_world_size" else "string"
        parser.addini(name, text, type=kind, default=None)
    parser.addini("torchmem_notes", notes, type="linelist")
    parser.addini("torchmem_tolerance", tolerance, type=_NUMBER_TYPE, default=None)
    parser.addini("torchmem_baseline_dir", directory, default=None)


def read_options(config: pytest.Config) -> Options:
    tolerances = []
    for where, value in (
        ("--torchmem-tolerance", config.option.torchmem_tolerance),
        ("torchmem_tolerance", _ini(config, "torchmem_tolerance")),
    ):
        if value is not None:
            # Not at the top, where it would double what an unused plugin imports.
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

    baseline_dir = _baseline_dir(config)
    reports = _report_paths(config, baseline_dir)
    update, prune, strict, measure_all = (
        config.getoption(f"torchmem_{name}") for name in ("update", "prune", "strict", "all")
    )
    prune_uncollected = config.option.torchmem_prune_uncollected
    prune = prune or prune_uncollected
    repeat = _repeat(config.option.torchmem_repeat)
    compare = any((config.option.torchmem, update, prune, strict, measure_all, reports, repeat))
    against = config.option.torchmem_against
    if compare := compare or against is not None:
        from pytest_torchmem.baselines.store import why_unreachable

        if problem := why_unreachable(baseline_dir):
            raise pytest.UsageError(f"cannot use the baseline directory: {problem}")
    return Options(
        compare=compare,
        update=update,
        prune=prune,
        prune_uncollected=prune_uncollected,
        strict=strict,
        measure_all=measure_all,
        repeat=repeat or 1,
        baseline_dir=baseline_dir,
        tolerances=tolerances,
        reports=reports,
        note_actions=actions,
        against=against and against.strip(),
    )


def use_chosen_gpu(config: pytest.Config, flags: argparse.Namespace) -> None:
    """Starts the virtual GPU that the flag or the ini option names, if any."""
    if flags.help or flags.version:
        return
    name = flags.torchmem_gpu or _ini(config, "torchmem_gpu")
    option, world_size = _world_size(config, flags)
    if name and name.strip().casefold() != "none":
        from pytest_torchmem.plugin.virtual_gpu_startup import start_virtual_gpu

        where = "--torchmem-gpu" if flags.torchmem_gpu else "torchmem_gpu"
        limit = flags.torchmem_value_limit or _ini(config, "torchmem_value_limit")
        start_virtual_gpu(config, where, name, world_size, limit)
    # --torchmem-gpu=none switches off all that the ini file says of the virtual GPU.
    elif world_size and (flags.torchmem_world_size or not flags.torchmem_gpu):
        raise pytest.UsageError(
            f"{option} needs --torchmem-gpu, since only on a virtual GPU can one process play a "
            "rank. For real ranks, run pytest under torchrun."
        )


def _world_size(config: pytest.Config, flags: argparse.Namespace) -> tuple[str, int | None]:
    """The option that gives it, and its value."""
    where, value = "--torchmem-world-size", flags.torchmem_world_size
    if value is None:
        where, value = "torchmem_world_size", _ini(config, "torchmem_world_size")
    text = str(value).strip()
    if text.casefold() == "none":
        return where, None
    if not (text.isdecimal() and int(text)):
        raise pytest.UsageError(f"{where}: {value!r} is not a whole number of ranks, 1 or more.")
    return where, int(text)


def _repeat(value: str | None) -> int | None:
    if value is None:
        return None
    digits = re.fullmatch(r"\s*\+?(\d{1,9})\s*", value)
    if not (digits and 1 <= (count := int(digits[1])) <= _MAX_REPEATS):
        raise pytest.UsageError(
            f"--torchmem-repeat: {value!r} is not a whole number of runs from 1 to {_MAX_REPEATS}."
        )
    if count > 1 and launched_rank() and not plays_first_rank():
        raise pytest.UsageError(
            "--torchmem-repeat cannot be used under torchrun: a rank that stops repeating a test "
            "would leave the others waiting. Tests that start their own ranks can be repeated."
        )
    return count


def _parse(where: str, parse: Callable[[Any], _Parsed], value: object) -> _Parsed:
    try:
        return parse(value)
    except SettingError as error:
        raise pytest.UsageError(f"{where}: {error}") from None


def _baseline_dir(config: pytest.Config) -> Path:
    if config.option.torchmem_baseline_dir:
        return typed_path(config.invocation_params.dir, config.option.torchmem_baseline_dir)
    name = "torchmem_baseline_dir"
    return _parse(name, partial(configured_directory, config.rootpath), _ini(config, name))


def _report_paths(config: pytest.Config, baseline_dir: Path) -> tuple[Path, ...]:
    paths = []
    for text in config.option.torchmem_report or ():
        paths.append(path := typed_path(config.invocation_params.dir, text))
        suffix = path.suffix.lower()
        if suffix not in RENDERERS:
            raise pytest.UsageError(f"--torchmem-report: {names_no_format(text)}")
        if problem := why_no_report_at(path, baseline_dir):
            raise pytest.UsageError(f"--torchmem-report: {text!r} {problem}")
    return tuple(dict.fromkeys(paths))


def _ini(config: pytest.Config, name: str, form: str = "one quoted text") -> Any:
    try:
        return config.getini(name)
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{error}. Write {name} as {form}.") from None
