"""The commands and their options. Each imports its work when it runs, so ``--help`` is quick."""

import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from pytest_torchmem.cli import arguments, review_commands
from pytest_torchmem.cli.arguments import Program, ProgramCommand
from pytest_torchmem.cli.output import NO_VERDICT, say
from pytest_torchmem.errors import BaselineError, MeasurementError, SettingError
from pytest_torchmem.git.errors import GitError

_Command = TypeVar("_Command", bound=Callable[..., Any])
_GPU_HELP = "One of `torchmem gpus`, or several of a kind: '4x h100'."


def _program_options(command: _Command) -> _Command:
    options = [
        click.option(
            "--world-size",
            type=click.IntRange(min=1),
            metavar="N",
            help="Play rank 0 of N, as if torchrun had started the program.",
        ),
        click.option(
            "--steps",
            default="3",
            metavar="N|all",
            callback=arguments.parse_steps,
            help="Stop the program after this many optimizer steps.  [default: 3]",
        ),
        click.option(
            "--writable",
            multiple=True,
            type=click.Path(file_okay=False, resolve_path=True),
            metavar="DIR",
            help="Let the program really change this folder. May be repeated.",
        ),
        click.option(
            "--value-limit",
            metavar="SIZE",
            callback=arguments.parse_size,
            help="Tensors up to this size hold true values.  [default: 2 MiB]",
        ),
        click.option("-m", "module", metavar="MODULE", help="Run a module, as `python -m` does."),
        click.argument("words", nargs=-1, metavar="(SCRIPT | -m MODULE) [ARGS]..."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="pytest-torchmem")
def torchmem() -> None:
    """Find out whether a PyTorch program fits a GPU, and review the baselines that git has."""


for _command in (review_commands.diff, review_commands.log, review_commands.merge):
    torchmem.add_command(_command)


@torchmem.command(cls=ProgramCommand, short_help="Say whether a program fits a GPU.")
@click.option("--gpu", "gpus", multiple=True, metavar="NAME", help=f"{_GPU_HELP} May be repeated.")
@click.option(
    "--report",
    "reports",
    multiple=True,
    metavar="PATH",
    callback=arguments.parse_reports,
    help="Write a report, as .md, .json or .html by the suffix. May be repeated.",
)
@_program_options
def run(
    gpus: tuple[str, ...],
    reports: list[Path],
    world_size: int | None,
    value_limit: int | None,
    steps: int | None,
    writable: tuple[str, ...],
    module: str | None,
    words: tuple[str, ...],
) -> int:
    """Run a program on a virtual GPU, and say whether it fits.

    \b
        torchmem run --gpu rtx-4090 train.py --batch-size 8

    Our options go before the program, and its own after it. Its checkpoints are discarded, and no
    file of yours is overwritten or deleted. The exit status is 0 if it fits, 1 if it does not, and
    2 for anything else.
    """
    from pytest_torchmem.cli.run import run_on_each
    from pytest_torchmem.programs.run_folder import RunRequest

    settings = arguments.parse_gpus(gpus, world_size, value_limit)
    program = Program.parse(module, words)
    return run_on_each(settings, program, RunRequest(steps, list(writable)), reports)


@torchmem.command(cls=ProgramCommand, short_help="Find the largest batch size that fits a GPU.")
@click.option("--gpu", "gpus", multiple=True, metavar="NAME", help=_GPU_HELP)
@_program_options
def fit(
    gpus: tuple[str, ...],
    world_size: int | None,
    value_limit: int | None,
    steps: int | None,
    writable: tuple[str, ...],
    module: str | None,
    words: tuple[str, ...],
) -> int:
    """Find the largest whole number, in place of {}, with which a program fits a GPU.

    \b
        torchmem fit --gpu rtx-4090 train.py --batch-size {}

    The number is the last line of stdout. The exit status is 0 if one was found, 1 if even the
    smallest does not fit, and 2 for anything else.
    """
    from pytest_torchmem.cli.fit import find_largest
    from pytest_torchmem.programs.run_folder import RunRequest

    settings, *others = arguments.parse_gpus(gpus, world_size, value_limit)
    if others:
        raise click.UsageError("fit takes one --gpu. Run it once for each.")
    program = Program.parse(module, words)
    if not program.has_placeholder:
        raise click.UsageError("none of the program's arguments holds {}, as in --batch-size {}.")
    return find_largest(settings, program, RunRequest(steps, list(writable)))


@torchmem.command(short_help="List the known GPUs.")
def gpus() -> int:
    """List the known GPUs. `usable` is what torch can have, once CUDA has taken its part."""
    from pytest_torchmem.gpus import GPUS
    from pytest_torchmem.text.tables import table
    from pytest_torchmem.text.units import BYTES

    rows = []
    for gpu in GPUS.values():
        if gpu.memory is not None and gpu.usable is not None:
            sizes = map(BYTES.format, (gpu.memory, gpu.usable))
            rows.append((gpu.name, *sizes, "{}.{}".format(*gpu.capability), gpu.torch_name))
    headers = ["name", "memory", "usable", "capability", "as torch names it"]
    click.echo("\n".join(table(rows, "<>>><", headers)))
    return 0


def _say_error(text: str) -> None:
    """It may quote a revision, a path or a damaged file."""
    from pytest_torchmem.text.tables import printable

    say(f"error: {printable(text)}")


def main() -> NoReturn:
    """Python's own status for an exception is 1, which here would say "does not fit"."""
    try:
        sys.exit(torchmem.main(prog_name="torchmem", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.ClickException as error:
        _say_error(error.format_message())
    except (BaselineError, GitError, SettingError) as error:
        _say_error(str(error))
    except MeasurementError as error:
        say(f"error: {error}")
    except (click.Abort, KeyboardInterrupt):
        say("interrupted.")
    except Exception:
        traceback.print_exc()
    sys.exit(NO_VERDICT)
