"""Cuts a document to a size, by whole items, and says what was cut."""

from collections.abc import Sequence
from typing import NamedTuple

_ROOM_FOR_NOTICE = 500
_ASSURED_SHARE = 0.1


class Section(NamedTuple):
    """A part of the document, whose last items may be cut."""

    noun: str
    """What its items are, in the plural."""
    head: str
    items: list[str]
    """The most important first. With none, the head and the tail are left out too."""
    tail: str
    dispensable: bool = False
    """It gets only the room that all other sections leave."""


def truncate(opening: str, sections: Sequence[Section], max_bytes: int) -> str:
    """Each section is guaranteed a small share. The rest goes to the first that can use it."""
    frames = "".join(section.head + section.tail for section in sections)
    room = max_bytes - len((opening + frames).encode()) - _ROOM_FOR_NOTICE
    kept = [0] * len(sections)
    needed = [index for index, section in enumerate(sections) if not section.dispensable]
    turns = [(index, int(room * _ASSURED_SHARE)) for index in needed]
    turns += [(index, room) for index in (*needed, *range(len(sections)))]
    for index, share in turns:
        for item in sections[index].items[kept[index] :]:
            size = len(item.encode())
            if size > min(share, room):
                break
            share, room = share - size, room - size
            kept[index] += 1
    cuts, texts = [], []
    for (noun, head, items, tail, _), count in zip(sections, kept, strict=True):
        if count:
            texts.append(head + "".join(items[:count]) + tail)
        if count < len(items):
            cuts.append(f"{len(items) - count} of {len(items)} {noun}")
    if cuts:
        opening += (
            f"Left out to fit a GitHub comment: the last {', '.join(cuts)}. "
            "The HTML and JSON reports have them.\n\n"
        )
    return opening + "".join(texts)
