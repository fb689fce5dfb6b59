"""Choosing layers or Python modules by their dotted names."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any, TypeAlias, cast

from pytest_torchmem.text.suggestions import suggest

Pattern: TypeAlias = str | re.Pattern[str]
Patterns: TypeAlias = Pattern | Iterable[Pattern] | None

_NAMES_OFFERED = 12


def parse_patterns(value: Patterns, argument: str) -> list[Pattern]:
    if value is None:
        return []
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    patterns: list[Any] = list(cast(Iterable[Any], value)) if is_many else [value]
    for pattern in patterns:
        if not isinstance(pattern, str | re.Pattern):
            raise TypeError(
                f"{argument} takes dotted names or patterns, such as 'encoder.0' or '*.attn', "
                f"not a {type(pattern).__name__}."
            )
    return [pattern.strip() if isinstance(pattern, str) else pattern for pattern in patterns]


def matches(name: str, patterns: Iterable[Pattern]) -> bool:
    """A string is a shell-style pattern, and also matches all that is under a matching name."""
    above = list(accumulate(name.split("."), lambda parent, own: f"{parent}.{own}"))
    return any(
        pattern.search(name)
        if isinstance(pattern, re.Pattern)
        else pattern in ("", *above) or any(fnmatchcase(part, pattern) for part in above)
        for pattern in patterns
    )


def select_layers(names: Collection[str], value: Patterns, argument: str) -> set[str]:
    """``None`` selects all. A pattern that matches nothing is an error."""
    if value is None:
        return set(names)
    chosen = set()
    for pattern in parse_patterns(value, argument):
        if not (found := {name for name in names if matches(name, [pattern])}):
            hint = suggest(str(getattr(pattern, "pattern", pattern)), filter(None, names))
            if len(names) > _NAMES_OFFERED and not hint.endswith("?"):
                hint = "The names are those of named_modules()."
            raise ValueError(f"{argument}={pattern!r} matches no layer. {hint}")
        chosen |= found
    return chosen
