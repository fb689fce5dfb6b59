"""What the command itself says. It goes to stderr, since stdout is the program's."""

from collections.abc import Sequence

import click

FITS, DOES_NOT_FIT, NO_VERDICT = 0, 1, 2
"""The exit statuses."""
_COLORS = {FITS: "green", DOES_NOT_FIT: "red", NO_VERDICT: "yellow"}


def say(first: str, rest: Sequence[str] = (), status: int | None = None) -> None:
    """Given a ``status``, the first line stands out in its color."""
    line = f"torchmem: {first}"
    click.echo(line if status is None else click.style(line, _COLORS[status], bold=True), err=True)
    for line in rest:
        click.echo(line, err=True)


def print_result(text: str) -> None:
    """For a command that runs no program. In UTF-8, which a locale such as C could not print."""
    click.echo(text.encode(), nl=False)
