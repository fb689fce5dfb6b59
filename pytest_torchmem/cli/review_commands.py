"""The options of ``torchmem diff``, ``log`` and ``merge``."""

from pathlib import Path

import click

from pytest_torchmem.cli import arguments

_baseline_dir = click.option(
    "--baseline-dir",
    metavar="DIR",
    help="Where the baselines are.  [default: where pytest would look from here]",
)


@click.command(short_help="Compare the baselines of two git revisions.")
@click.argument("revisions", nargs=-1, metavar="[OLD [NEW]]")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "md", "json"], case_sensitive=False),
    default="text",
    show_default=True,
    help="md fits in a pull request's comment.",
)
@click.option("--exit-code", is_flag=True, help="Exit with 1 if any entry differs.")
@_baseline_dir
def diff(revisions: tuple[str, ...], form: str, exit_code: bool, baseline_dir: str | None) -> int:
    """Compare the baselines of two git revisions, and say why they differ. No test is run.

    \b
        torchmem diff                  from HEAD to the working tree
        torchmem diff main             from main to the working tree
        torchmem diff v1.0 v1.1        from one to the other, as does v1.0..v1.1
        torchmem diff main...HEAD      what HEAD has changed since it left main

    The exit status is 2 if anything could not be compared.
    """
    from pytest_torchmem.cli.diff import show_diff

    return show_diff(revisions, baseline_dir, form, exit_code=exit_code)


@click.command(short_help="Show each figure over the commits that changed it.")
@click.argument("pattern", required=False)
@click.option(
    "--figure", "figures", multiple=True, metavar="NAME", help="Only this one. May be repeated."
)
@click.option(
    "--report",
    "reports",
    multiple=True,
    metavar="PATH",
    callback=arguments.parse_reports,
    help="Also write it as .md, .json or, with charts, .html. May be repeated.",
)
@_baseline_dir
def log(
    pattern: str | None, figures: tuple[str, ...], reports: list[Path], baseline_dir: str | None
) -> int:
    """Show each figure over the commits of this branch that changed it, most grown first.

    \b
        torchmem log test_train --figure peak --report creep.html

    PATTERN is a part of a test's id, and may hold * and ?.
    """
    from pytest_torchmem.cli.log import show_log

    return show_log(pattern, figures, reports, baseline_dir)


@click.command(short_help="Merge a baseline file, as a merge driver for git.")
@click.argument("base", type=Path)
@click.argument("ours", type=Path)
@click.argument("theirs", type=Path)
def merge(base: Path, ours: Path, theirs: Path) -> int:
    """Merge two versions of a baseline file entry by entry, and write the result to OURS.

    \b
        echo 'baselines/**/*.json merge=torchmem' >> .gitattributes
        git config merge.torchmem.driver 'torchmem merge %O %A %B || git merge-file %A %O %B'

    An entry that both sides changed differently fails its test until pytest --torchmem-update has
    recorded it again. If a file cannot be read, OURS is left alone and the exit status is 2.
    """
    from pytest_torchmem.cli.merge import merge_into_ours

    return merge_into_ours(base, ours, theirs)
