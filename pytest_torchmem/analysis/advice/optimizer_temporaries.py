"""``optimizer-temporaries``: a ``foreach`` step has temporaries for all parameters at once."""

from collections.abc import Iterator
from itertools import pairwise

from pytest_torchmem.analysis.advice.lifetimes import OptimizerRun, Phase, StepLifetimes
from pytest_torchmem.analysis.advice.replay import Interval, Replay, Rewrite
from pytest_torchmem.analysis.advice.wording import at_line
from pytest_torchmem.measurement import Advice

_HAVE_FUSED = ("Adam", "AdamW", "SGD")
_LOOP_TEMPORARIES = {
    "Adadelta": ((2, 1), (1, 2)),
    "Adagrad": ((1, 1),),
    "Adamax": ((1, 0),),
    "ASGD": (),
    "NAdam": ((2, 1),),
    "RAdam": ((2, 1),),
    "RMSprop": ((1, 1),),
    "Rprop": ((3, 1),),
}
"""At the fullest moments of torch's loop: copies of this parameter, and of the one before it."""


def optimizer_advice(step: StepLifetimes, replay: Replay) -> Iterator[Advice]:
    running = [run for run in step.optimizers if run.start <= replay.peak_time <= run.end]
    # The innermost, since accelerate and others wrap torch's optimizer.
    if not running or (name := running[-1].name) not in (*_HAVE_FUSED, *_LOOP_TEMPORARIES):
        return
    rewrite = Rewrite()
    for run in step.optimizers:
        if run.name == name:
            _without_foreach(step, run, rewrite)
    if name in _HAVE_FUSED:
        remedy = f"Pass `fused=True` to {name} in place of `foreach`, which costs no speed."
    else:
        remedy = f"Pass `foreach=False` to {name}, which costs some speed on a GPU."
    yield Advice(
        "optimizer-temporaries",
        replay.saving(rewrite),
        f"The peak is in {name}'s step{at_line(running[-1].own_line)}, which has temporaries for "
        f"all parameters at once. {remedy}",
    )


def _without_foreach(step: StepLifetimes, optimizer: OptimizerRun, rewrite: Rewrite) -> None:
    operators = step.operators_in(optimizer.start, optimizer.end)
    lists = [run for run in operators if run.name.startswith("aten::_foreach_") and run.outputs]
    lists = [run for run in lists if run.phase is Phase.OPTIMIZER]
    if not lists:
        return
    for tensor in step.born_in(lists[0].start, optimizer.end):
        if tensor.role is None and tensor.death <= optimizer.end:
            rewrite.remove(tensor)
    for run in lists:
        sizes = [0, *(tensor.size for tensor in run.outputs)]
        for own, earlier in _LOOP_TEMPORARIES.get(optimizer.name, ()):
            most = max(own * size + earlier * before for before, size in pairwise(sizes))
            rewrite.added.append(Interval(run.start + own / 8, run.start + (own + 1) / 8, most))
