"""``stale-gradients``: the last step's gradients are alive in the forward pass, for nothing."""

from collections import defaultdict
from collections.abc import Iterator

from pytest_torchmem.analysis.advice.lifetimes import (
    BEFORE_THE_STEP,
    OperatorRun,
    StepLifetimes,
    TensorSpan,
)
from pytest_torchmem.analysis.advice.replay import Interval, Replay, Rewrite
from pytest_torchmem.analysis.advice.wording import at_line
from pytest_torchmem.events import Role
from pytest_torchmem.measurement import Advice

_ZEROING = ("aten::zero_", "aten::_foreach_zero_")


def stale_gradient_advice(step: StepLifetimes, replay: Replay) -> Iterator[Advice]:
    rewrite = Rewrite()
    zeroing: list[OperatorRun] = []
    by_size: dict[int, list[TensorSpan]] = defaultdict(list)
    for tensor in (*step.older, *step.tensors):
        if tensor.role is not Role.GRADIENTS or tensor.is_read_in_parts:
            continue
        if zeroed := [run for run in tensor.readers if run.name in _ZEROING]:
            by_size[tensor.size].append(tensor)
            zeroing += zeroed
        elif tensor.freed_by is None and (time := _stale_from(step, tensor)) is not None:
            rewrite.free_by(tensor, time)
    sums = _accumulations(step)
    for size, gradients in by_size.items():
        for index, gradient in enumerate(gradients):
            _set_to_none(step, gradient, sums[size][index :: len(gradients)], rewrite)
    if zeroing:
        text = (
            f"The gradients are filled with zeros{at_line(zeroing[0].own_line)}, so they stay "
            "alive through the forward pass. Call `zero_grad()` without `set_to_none=False`, "
            "before the forward pass, which costs nothing."
        )
    else:
        freed_at = min(rewrite.deaths.values(), default=0)
        calls = (one for one in step.modules if one.start >= freed_at)
        lines = (run.own_line for run in step.operators_in(freed_at, step.end))
        line = next((call.own_line for call in calls), None) or next(lines, None)
        text = (
            f"The last step's gradients are still alive in the forward pass{at_line(line)}, and "
            "are not accumulated. Call `zero_grad()` before that line, or right after "
            "`optimizer.step()`, which costs nothing."
        )
    yield Advice("stale-gradients", replay.saving(rewrite), text)


def _stale_from(step: StepLifetimes, gradient: TensorSpan) -> float | None:
    """When it was last needed, if it is clear that nothing will be added to it."""
    # The recorder may skip what an optimizer reads.
    steps = [run.end for run in step.optimizers if gradient.birth < run.end < gradient.death]
    used = max([gradient.birth, *steps, *(run.end for run in gradient.readers)])
    if step.next_node(used) < min(gradient.death, step.end):
        return None
    # One that is never dropped may be accumulated in a later block, unless it has been applied.
    if gradient.death > step.end and steps[-1:] != [used]:
        return None
    return used


def _accumulations(step: StepLifetimes) -> dict[int, list[float]]:
    """By size, the times at which a new gradient was added to a parameter's, and freed."""
    times: dict[int, list[float]] = defaultdict(list)
    for tensor in sorted(step.tensors, key=lambda one: one.death):
        if tensor.freed_by and tensor.freed_by.name.endswith("AccumulateGrad"):
            times[tensor.size].append(tensor.death)
    return times


def _set_to_none(
    step: StepLifetimes, gradient: TensorSpan, sums: list[float], rewrite: Rewrite
) -> None:
    """It would live from the first backward pass that makes it until it is zeroed."""
    zeroings = [run.start for run in gradient.readers if run.name in _ZEROING]
    # A loop that ends each step by zeroing began this one with zeros too.
    starts_empty = not sums or zeroings[0] < sums[0] or zeroings[-1] > sums[-1]
    is_older = gradient.birth == BEFORE_THE_STEP
    since: float | None = None if is_older and starts_empty else gradient.birth
    rewrite.remove(gradient)
    for time in sorted([*sums, *zeroings]):
        if time not in zeroings:
            since = time if since is None else since
        elif since is not None:
            steps = [one.end for one in step.optimizers if since < one.end < time]
            rewrite.added.append(Interval(since, max(steps, default=time), gradient.size))
            since = None
    if since is not None:
        rewrite.added.append(Interval(since, gradient.death, gradient.size))
