"""``--torchmem-notes``: which notes fail a test, and which are hidden."""

import re
from collections.abc import Iterable, Mapping

from pytest_torchmem.errors import SettingError
from pytest_torchmem.notes import NOTES, Note
from pytest_torchmem.text.suggestions import suggest

_ACTIONS = ("error", "ignore", "default")


def parse_note_actions(texts: Iterable[object]) -> dict[str, str]:
    """The action for each code that entries such as ``error:all`` name. A later entry wins."""
    actions: dict[str, str] = {}
    text = re.sub(r"[ \t]*:[ \t]*", ":", "\n".join(map(str, texts)))
    for entry in re.findall(r"[^\s,;]+", text):
        action, _, code = entry.casefold().replace("_", "-").partition(":")
        if not (action and code):
            raise SettingError(f"{entry!r} is not ACTION:CODE. Write, for example, 'error:all'.")
        if action not in _ACTIONS:
            raise SettingError(f"there is no action named {action!r}. {suggest(action, _ACTIONS)}")
        if code not in (codes := ["all", *NOTES]):
            raise SettingError(f"there is no note named {code!r}. {suggest(code, codes)}")
        actions |= dict.fromkeys(NOTES if code == "all" else [code], action)
    return actions


def visible(notes: Iterable[Note], actions: Mapping[str, str]) -> tuple[Note, ...]:
    return tuple(note for note in notes if actions.get(note.code) != "ignore")


def errors_among(notes: Iterable[Note], actions: Mapping[str, str]) -> list[Note]:
    return [note for note in notes if actions.get(note.code) == "error"]
