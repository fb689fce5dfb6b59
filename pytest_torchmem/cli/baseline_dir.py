"""Which baselines ``torchmem diff`` and ``torchmem log`` read."""

import os
from contextlib import suppress
from pathlib import Path

import click

from pytest_torchmem.baselines.directory import typed_path
from pytest_torchmem.baselines.store import why_unreachable
from pytest_torchmem.git.errors import GitError
from pytest_torchmem.git.repository import Repository
from pytest_torchmem.review.project import find_directories

NAME_IT = "Run this where you run pytest, or name the directory with --baseline-dir."


def locate(named: str | None) -> tuple[Path, Path]:
    """A folder of the repository to read, and the baseline directory."""
    if named is None:
        root, directory = find_directories(Path.cwd())
    else:
        root, directory = Path.cwd(), typed_path(Path.cwd(), named)
        # It may be in another repository than we are, such as a submodule.
        with suppress(GitError):
            root = Repository(Path(os.path.realpath(directory))).top
    if problem := why_unreachable(directory):
        raise click.UsageError(f"cannot use the baseline directory: {problem}")
    return root, directory
