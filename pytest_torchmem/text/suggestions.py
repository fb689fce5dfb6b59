"""Suggestions for mistyped words."""

from collections.abc import Iterable


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or all of them if none is close."""
    from difflib import get_close_matches  # Not for every run: only a mistake needs it.

    by_folded = {choice.casefold(): choice for choice in choices}
    close = get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.5)
    if close:
        return f"Did you mean {by_folded[close[0]]!r}?"
    return f"Use one of: {', '.join(by_folded.values())}."
