"""Turns the notes of a recording into those that hold for a whole program."""

from collections.abc import Iterable, Iterator

from pytest_torchmem import notes
from pytest_torchmem.notes import Note

# The allocator's history, or another note, has made up for what these warn of.
_MADE_UP_FOR = (notes.OTHER_THREADS, notes.META_TENSORS, notes.RESIZED_STORAGE, notes.BACKWARD_ONLY)
_LINES_NAMED = 5
_FEW_WEIGHTS = 16 * 2**20


def program_notes(recorded: Iterable[Note], host_weights: int) -> tuple[Note, ...]:
    """Each once. All the lines that read a made-up value are in one note."""
    found = list(dict.fromkeys(recorded))
    # accelerate leaves meta tensors in the place of the weights that it offloads.
    if notes.META_TENSORS in found or host_weights > _FEW_WEIGHTS:
        found.append(notes.WEIGHTS_ON_HOST)
    dropped = {note.code for note in (*_MADE_UP_FOR, notes.MADE_UP_VALUE)}
    says_nccl = notes.NCCL_BUFFERS in found
    kept = [
        note
        for note in found
        if note.code not in dropped
        and not (says_nccl and note.code == notes.UNMODELLED_CALL.code and "ncclComm" in note)
    ]
    return (*kept, *_made_up([note for note in found if note.code == notes.MADE_UP_VALUE.code]))


def _made_up(reads: list[Note]) -> Iterator[Note]:
    after_reader = notes.MADE_UP_VALUE.removeprefix("{reader}")
    if readers := [note.removesuffix(after_reader) for note in reads]:
        more = f" and {len(readers) - _LINES_NAMED} more" if len(readers) > _LINES_NAMED else ""
        text = ", ".join(readers[:_LINES_NAMED]) + more + after_reader
        yield Note(text.replace("--torchmem-value-limit", "--value-limit"), reads[0].code)
