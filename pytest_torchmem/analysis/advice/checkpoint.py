"""``checkpoint``: repeated blocks save activations that the backward pass could recompute."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import isqrt
from typing import NamedTuple

from pytest_torchmem.analysis.advice.lifetimes import (
    ModuleRun,
    NodeRun,
    Phase,
    StepLifetimes,
    TensorSpan,
)
from pytest_torchmem.analysis.advice.replay import Interval, Replay, Rewrite, fullest
from pytest_torchmem.analysis.advice.saved_tensors import (
    cached_until,
    possible_savers,
    saves_anything,
)
from pytest_torchmem.analysis.advice.variables import Variables
from pytest_torchmem.analysis.advice.wording import is_in_transformers, layers_named
from pytest_torchmem.measurement import Advice
from pytest_torchmem.text.units import FLOPS

_LEAST_LAYERS_IN_SEQUENTIAL = 6
# Smaller blocks take more edits, so they must save clearly more than the blocks around them.
_CLEARLY_MORE = 1.2


class _Region(NamedTuple):
    """What one call of ``checkpoint`` would run."""

    module: ModuleRun
    start: int
    end: int


def checkpoint_advice(
    step: StepLifetimes, replay: Replay, variables: Variables
) -> Iterator[Advice]:
    best: Advice | None = None
    for regions, segments in _candidates(step):
        trial = _Checkpointing(step, variables, regions)
        if len(trial.modules) < (1 if segments else 2):
            continue
        saves = replay.saving(trial.rewrite)
        if saves > (best.saves * _CLEARLY_MORE if best else 0):
            best = Advice("checkpoint", saves, _text(step, trial, segments))
    if best:
        yield best


def _candidates(step: StepLifetimes) -> Iterator[tuple[list[_Region], int]]:
    """Blocks of one class, outermost first. Then each long ``Sequential``, with its segments."""
    blocks: dict[tuple[str, int], list[_Region]] = defaultdict(list)
    chains: dict[int, list[ModuleRun]] = defaultdict(list)
    depths: dict[ModuleRun | None, int] = {None: 0}
    for module in step.modules:
        depths[module], kind = depths[module.caller] + 1, step.class_of(module)
        is_model = module.caller is None and not step.names.get(module.layer)
        if module.layer in step.names and not is_model:
            blocks[kind, depths[module]].append(_Region(module, module.start, module.end))
        if kind == "Sequential" and len(module.callees) >= _LEAST_LAYERS_IN_SEQUENTIAL:
            chains[module.layer].append(module)
    repeated: dict[tuple[str, int], list[_Region]] = defaultdict(list)
    for (kind, depth), regions in sorted(blocks.items(), key=lambda item: item[0][1]):
        # Calling a model twice, as in gradient accumulation, does not make its parts repeated.
        models = {_outermost(region.module) for region in regions}
        if len(regions) > (len(models) if depth > 1 else 1):
            # The layers of an encoder and of a decoder go together.
            module = regions[0].module
            is_listed = module.callees and step.names[module.layer][-1:].isdecimal()
            repeated["" if is_listed else kind, depth] += regions
    yield from ((regions, 0) for regions in repeated.values())
    has_blocks = any(regions[0].module.callees for regions in repeated.values())
    for calls in () if has_blocks else chains.values():
        segments = isqrt(len(calls[0].callees))
        yield [region for call in calls for region in _segments(call, segments)], segments


def _outermost(module: ModuleRun) -> ModuleRun:
    while module.caller:
        module = module.caller
    return module


def _segments(chain: ModuleRun, segments: int) -> Iterator[_Region]:
    """As ``checkpoint_sequential`` cuts them. It runs the last one as usual."""
    length = len(chain.callees) // segments
    for first in range(0, length * (segments - 1), length):
        yield _Region(chain, chain.callees[first].start, chain.callees[first + length - 1].end)


class _Checkpointing:
    """The step as it would be with ``use_reentrant=False`` around each of the regions."""

    def __init__(self, step: StepLifetimes, variables: Variables, regions: Sequence[_Region]):
        self._step, self._variables = step, variables
        self.rewrite = Rewrite()
        self.modules: list[ModuleRun] = []
        self.flops = 0
        self.has_switch = _has_switch(step, regions[0])
        self._inputs: list[tuple[TensorSpan, int]] = []
        for region in regions:
            self._add(region)
        for tensor, time in self._inputs:
            self.rewrite.keep_until(tensor, time)

    def _add(self, region: _Region) -> None:
        step, (_, start, end) = self._step, region
        operators = step.operators_in(start, end)
        nodes = {node for run in operators for node in run.nodes}
        made = [one for one in step.born_in(start, end) if one.is_from_forward]
        if not any(one.freed_by in nodes for one in made):
            return  # It is checkpointed already, or no backward pass goes through it.
        last_saver = [run for run in operators if run.nodes and saves_anything(run)][-1:]
        # The last operator that saves anything sets off recomputing, which stops before it.
        stop = last_saver[0].start if last_saver else end
        recomputed_at = min(node.start for node in (last_saver[0].nodes if last_saver else nodes))
        last_end = max(node.end for node in nodes)
        self.modules.append(region.module)
        self.flops += sum(run.flops for run in operators if run.start < stop)

        for tensor in made:
            savers = [node for run in possible_savers(tensor) for node in run.nodes]
            ends = [node.end for node in savers if node in nodes and node.end < tensor.death]
            if tensor.freed_by in nodes or ends:
                until = tensor.death if tensor.freed_by in nodes else max(ends)
                self.rewrite.added.append(Interval(recomputed_at, until, tensor.size))
            if tensor.freed_by in nodes:
                self._free_original(tensor, end, [node for node in savers if node not in nodes])
        if self.has_switch:
            # It also turns off the cache of keys and values.
            for tensor in made:
                if tensor.death > end and not (
                    _is_output(tensor, end) or cached_until(step, tensor)
                ):
                    self.rewrite.free_by(tensor, end)
        again = (Interval(one.birth, one.death, one.size) for one in made if one.birth < stop)
        self.rewrite.added.append(Interval(recomputed_at - 0.5, recomputed_at, fullest(again)[0]))
        for run in operators:
            older = (one for one in run.inputs if one.birth < start and one.is_from_forward)
            self._inputs += ((one, last_end) for one in older)

    def _free_original(self, tensor: TensorSpan, end: int, later_savers: list[NodeRun]) -> None:
        dropped = self._variables.dropped_at(tensor)
        if _is_output(tensor, end):
            self.rewrite.free_by(tensor, max([dropped, *(node.end for node in later_savers)]))
        else:
            self.rewrite.free_by(tensor, cached_until(self._step, tensor) or min(dropped, end))


def _is_output(tensor: TensorSpan, end: int) -> bool:
    return any(run.phase is Phase.FORWARD and run.start > end for run in tensor.readers)


def _has_switch(step: StepLifetimes, region: _Region) -> bool:
    """``gradient_checkpointing_enable`` checkpoints the members of a model's list of layers."""
    *parents, index = step.names.get(region.module.layer, "").split(".")
    is_layer = index.isdecimal() and not any(part.isdecimal() for part in parents)
    return is_layer and is_in_transformers(step.operators_in(region.start, region.end))


def _text(step: StepLifetimes, trial: _Checkpointing, segments: int) -> str:
    layers = layers_named(step, trial.modules)
    if segments:
        how = (
            f"Run {layers} through `torch.utils.checkpoint.checkpoint_sequential(layers, "
            f"{segments}, x, use_reentrant=False)`"
        )
    elif trial.has_switch:
        how = f"Checkpoint {layers} with `model.gradient_checkpointing_enable()`"
    else:
        how = (
            f"Call each of {layers} through "
            "`torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)`"
        )
    if not trial.flops:
        return f"{how}. Backward then recomputes their activations, with no matrix product."
    return f"{how}. Backward then recomputes their activations, for {FLOPS.format(trial.flops)}."
