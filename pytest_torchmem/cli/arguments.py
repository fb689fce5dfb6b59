"""Checks the command line, and tells our part of it from the program's."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from pytest_torchmem.baselines.directory import why_no_report_at
from pytest_torchmem.reports.formats import RENDERERS, names_no_format

if TYPE_CHECKING:
    from pytest_torchmem.virtual_gpu.settings import VirtualGpuSettings

PLACEHOLDER = "{}"
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


class ProgramCommand(click.Command):
    """As for Python itself, all that follows the script or the module is the program's."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        place = 0
        while place < len(args) and (word := args[place]).startswith("-") and word != "--":
            is_whole = "=" in word or (len(word) > 2 and not word.startswith("--"))
            place += 1 if is_whole else 2
            if word.startswith("-m") and place <= len(args):
                return super().parse_args(ctx, [*args[:place], "--", *args[place:]])
        return super().parse_args(ctx, args)


class Program(NamedTuple):
    """What to run."""

    name: str
    target: tuple[str, ...]
    """For Python: a script, or ``-m`` and a module."""
    arguments: tuple[str, ...]

    @classmethod
    def parse(cls, module: str | None, words: Sequence[str]) -> "Program":
        name = module or next(iter(words), "")
        if name in _LAUNCHERS and not os.path.exists(name):
            raise click.UsageError(f"leave out {name} and its options, and give --world-size N.")
        if module:
            return cls(module, ("-m", module), tuple(words))
        if not name:
            raise click.UsageError("name the program: a script, or -m and a module.")
        return cls(name, ("--", _script(name)), tuple(words[1:]))

    @property
    def has_placeholder(self) -> bool:
        return any(PLACEHOLDER in word for word in self.arguments)

    def with_number(self, number: int) -> "Program":
        filled = (word.replace(PLACEHOLDER, str(number)) for word in self.arguments)
        return self._replace(arguments=tuple(filled))

    def for_python(self) -> list[str]:
        return [*self.target, *self.arguments]

    def __str__(self) -> str:
        return shlex.join([self.name, *self.arguments])


def _script(name: str) -> str:
    """A file or a package's folder, or a command that pip has installed, such as ``trl``."""
    if os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")):
        return name
    if name.startswith("python") and shutil.which(name):
        raise click.UsageError(f"leave out {name!r}: the script runs in torchmem's own Python.")
    if not (command := shutil.which(name)):
        raise click.UsageError(f"there is no script named {name!r}.")
    with open(command, "rb") as file:
        if (start := file.read(512)).startswith(b"#!") and b"python" in start:
            return command
    raise click.UsageError(f"{name!r} is not a Python program.")


def parse_gpus(
    names: Sequence[str], world_size: int | None, value_limit: int | None
) -> "list[VirtualGpuSettings]":
    from pytest_torchmem.gpus import DESCRIBE_ANOTHER
    from pytest_torchmem.virtual_gpu.settings import VirtualGpuSettings

    if not names:
        raise click.UsageError("name a GPU with --gpu. `torchmem gpus` lists them.")
    try:
        parsed = [VirtualGpuSettings.parse(name, world_size, value_limit) for name in names]
    except ValueError as error:
        message = str(error).replace(DESCRIBE_ANOTHER, "`torchmem gpus` lists them.")
        raise click.UsageError(f"--gpu: {message}") from None
    return list(dict.fromkeys(parsed))


def parse_size(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    from pytest_torchmem.text.units import BYTES

    try:
        return None if text is None else BYTES.parse(text)
    except ValueError as error:
        raise click.UsageError(f"{option.opts[0]}: {error}") from None


def parse_steps(context: click.Context, option: click.Parameter, text: str) -> int | None:
    if (word := text.strip().casefold()) == "all":
        return None
    if not (word.isdecimal() and len(word) < 20 and int(word)):
        raise click.UsageError(f"--steps takes a whole number, 1 or more, or 'all', not {text!r}.")
    return int(word)


def parse_reports(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> list[Path]:
    paths = []
    for text in texts:
        from pytest_torchmem.reports.files import cannot_write, try_writing

        paths.append(path := Path(text.strip()).expanduser().absolute())
        if path.suffix.lower() not in RENDERERS:
            raise click.UsageError(f"--report: {names_no_format(text)}")
        if problem := why_no_report_at(path, None):
            raise click.UsageError(f"--report: {text!r} {problem}")
        try:
            try_writing(path)
        except OSError as error:
            raise click.UsageError(f"--report: {cannot_write(path, error)}") from None
    return list(dict.fromkeys(paths))
