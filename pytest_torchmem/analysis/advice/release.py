"""``release``: only Python keeps a tensor alive at the peak, and nothing reads it again."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from pytest_torchmem.analysis.advice.lifetimes import StepLifetimes, TensorSpan
from pytest_torchmem.analysis.advice.replay import Replay, Rewrite
from pytest_torchmem.analysis.advice.saved_tensors import possible_savers
from pytest_torchmem.analysis.advice.statements import Statement
from pytest_torchmem.analysis.advice.variables import Reference, Variables
from pytest_torchmem.analysis.advice.wording import place
from pytest_torchmem.events import SourceLine
from pytest_torchmem.measurement import Advice
from pytest_torchmem.source_files import is_installed
from pytest_torchmem.text.units import BYTES

_MOST_TRIED = 8


class _Release(NamedTuple):
    """The user could let go of a tensor after a statement. It would be freed at ``time``."""

    reference: Reference
    after: Statement
    time: float


def release_advice(step: StepLifetimes, replay: Replay, variables: Variables) -> Iterator[Advice]:
    if step.was_cut_short:
        return
    keeps_graph = not any(one.freed_by and one.is_from_forward for one in step.tensors)
    groups: dict[SourceLine, list[_Release]] = defaultdict(list)
    for tensor, references in variables.references.items():
        is_free = not _is_held_by_autograd(tensor, keeps_graph)
        if is_free and (release := _release(step, tensor, references)):
            groups[release.reference.statement.line].append(release)
    leftovers: dict[tuple[SourceLine | None, int], list[TensorSpan]] = defaultdict(list)
    for tensor in step.older:
        if tensor.role is None and not tensor.readers and tensor.death < step.end:
            leftovers[tensor.own_line, tensor.size].append(tensor)
    trials = []
    for releases in groups.values():
        rewrite = Rewrite()
        for reference, _, time in releases:
            rewrite.free_by(reference.tensor, time)
            # In a program's loop, the same variable still has the last step's tensor.
            for older in leftovers.get((reference.tensor.own_line, reference.tensor.size), ()):
                rewrite.remove(older)
        early = (one for one, time in rewrite.deaths.items() if time <= replay.peak_time)
        gone = set(filter(replay.is_at_peak, early))
        if size := sum(one.size for one in gone):
            # The line may also make a tensor that is needed until after the peak.
            helpful = [one for one in releases if one.reference.tensor in gone]
            trials.append((size, rewrite, helpful or releases))
    for size, rewrite, releases in sorted(trials, key=itemgetter(0), reverse=True)[:_MOST_TRIED]:
        yield Advice("release", replay.saving(rewrite), _text(releases, size))


def _is_held_by_autograd(tensor: TensorSpan, keeps_graph: bool) -> bool:
    """Whether its death is autograd's doing, or might be."""
    if tensor.freed_by is not None:
        return True
    return any(keeps_graph or not saver.nodes for saver in possible_savers(tensor))


def _release(
    step: StepLifetimes, tensor: TensorSpan, references: list[Reference]
) -> _Release | None:
    own = [one for one in references if not is_installed(one.statement.line.filename)]
    if not own:
        return None
    longest = max(own, key=lambda one: (one.end, one.start))
    if step.operators_in(longest.end + 1, tensor.death):
        return None  # Something else holds it, and we do not know what.
    since = min(one.start for one in own if one.frame is longest.frame and one.end == longest.end)
    # Of `loss, logits = ...` it is not known which has it, so take the one that is done first.
    reference = min(
        (one for one in own if one.start == since and one.frame is longest.frame), key=_last_needed
    )
    unseen = step.unseen_reads[: bisect_left(step.unseen_reads, tensor.death)]
    last_use = max([_last_needed(reference), *unseen[-1:], *(run.end for run in tensor.readers)])
    finished = reference.frame.finished
    index = bisect_left(finished, last_use, key=itemgetter(0))
    if index < len(finished):
        time, after = finished[index]
    elif reference.statement.stores_in:
        time, after = last_use, reference.statement
    else:
        return None
    # If autograd has saved it as well, it goes with the last node that needs it.
    nodes = [node.end for saver in possible_savers(tensor) for node in saver.nodes]
    time = max([time, *nodes])
    return _Release(reference, after, time) if time < tensor.death else None


def _last_needed(reference: Reference) -> int:
    """Some uses run no operator, such as ``x.numpy()`` and ``output.backward(x)``."""
    times = reference.frame.needs.get(reference.name, [])
    before = bisect_right(times, reference.end)
    return max([reference.start, *times[max(before - 1, 0) : before]])


def _text(releases: list[_Release], size: int) -> str:
    reference, after, _ = max(releases, key=lambda one: one.reference.tensor.size)
    statement, name = reference.statement, reference.name
    where, amount = place(statement.line), BYTES.format(size)
    if statement.stores_in:
        return (
            f"`{statement.stores_in}` keeps {amount} alive at the peak, from {where}, and nothing "
            "reads that again in the step. Do not store it, or store less of it; if you need it "
            "later, that costs computing it again."
        )
    subject = f"`{name}`, from {where}," if name else f"The result of {where}"
    action = f"write `del {name}`" if name else "`del` its variable"
    return (
        f"{subject} keeps {amount} alive at the peak that your code does not read after line "
        f"{after.line.lineno}. Take out what you still need, such as the loss, and {action} "
        "after that line, which costs nothing."
    )
