"""Which tensors autograd or autocast may hold, as far as their operators tell."""

import re
from collections.abc import Iterable
from itertools import pairwise

from pytest_torchmem.analysis.advice.lifetimes import OperatorRun, StepLifetimes, TensorSpan
from pytest_torchmem.events import Role

_SAVES_OUTPUT = (
    "relu|tanh|sigmoid|exp|r?sqrt|reciprocal|(_safe|_?log)?_?softmax|logsumexp|a?max|a?min"
    "|.*attention.*|.*norm|lstm|gru|rnn_.*"
)
_SAVES_NO_INPUT = (
    "add|r?sub|neg|to|_to_copy|type_as|contiguous|reshape(_as)?|flatten|clone|copy|cat|stack|sum"
    "|mean|(native_)?dropout|relu|tanh|sigmoid|exp|r?sqrt|(_safe|_?log)?_?softmax|argmax|item"
    "|cross_entropy_loss|pad|constant_pad_nd|repeat|roll|tri[lu]|eq|ne|[gl][te]|upsample.*"
)
_saves_output = re.compile(rf"aten::({_SAVES_OUTPUT})_?").fullmatch
_saves_no_input = re.compile(rf"aten::({_SAVES_NO_INPUT})_?").fullmatch


def possible_savers(tensor: TensorSpan) -> list[OperatorRun]:
    """The operators whose backward nodes may have saved it."""
    if (maker := tensor.maker) is None:
        return []
    savers = [
        reader
        for reader in tensor.readers
        # In place, an operator's input is its output.
        if not _saves_no_input(reader.name) or (_saves_output(reader.name) and not reader.outputs)
    ]
    # Attention's math kernel saves scaled copies.
    savers = [saver for saver in savers if not (saver.runs_math_attention and _copies_all(saver))]
    if _saves_output(maker.name) or is_only_for_backward(tensor):
        savers.append(maker)
    savers += [run.function for run in (maker, *tensor.readers) if run.function]
    return [saver for saver in savers if saver.adds_to_graph]


def _copies_all(attention: OperatorRun) -> bool:
    """Grouped keys and values are repeated, and so it does not even save the values."""
    return len({one.size for one in attention.inputs}) > 1


def saves_anything(run: OperatorRun) -> bool:
    saves_input = not _saves_no_input(run.name) and bool(run.inputs or run.flops)
    return saves_input or bool(_saves_output(run.name)) or "dropout" in run.name


def is_only_for_backward(tensor: TensorSpan) -> bool:
    """Such as dropout's mask: an operator has made it, but does not return it."""
    if (maker := tensor.maker) is None or tensor.readers:
        return False
    return tensor.death > maker.end and tensor not in results_of(maker)


def results_of(run: OperatorRun) -> list[TensorSpan]:
    """What it returns, as far as can be told: what is read later, or else one tensor."""
    if run.results is None:
        outputs = [one for one in run.outputs if one.death > run.end]
        # Norms and fused attention allocate their result first, and composite operators last.
        likely = outputs[:1] if re.search("norm|attention|pool", run.name) else outputs[-1:]
        run.results = [one for one in outputs if one.readers] or likely
    return run.results


def dropout_masks(operators: Iterable[OperatorRun]) -> list[TensorSpan]:
    """Those of the CPU's dropout, which fills a tensor like its input with noise."""
    masks = []
    for run in operators:
        if run.name == "aten::bernoulli_":
            masks += run.inputs
        for call, after in pairwise(run.inner):
            if (call.event.name, after.event.name) == ("aten::dropout", "aten::empty_like"):
                masks += [one for one in run.outputs if one.birth > after.start][:1]
    return masks


def cached_until(step: StepLifetimes, tensor: TensorSpan) -> int:
    """Autocast keeps its copy of a trained weight until its block ends. 0 for other tensors."""
    if (maker := tensor.maker) is None or (module := maker.module) is None:
        return 0
    autocast = module.modes.get("autocast", "off")
    if (
        autocast == "off"
        or "without" in autocast
        or step.layers[module.layer].settings.get("frozen")
    ):
        return 0
    weights = sum(one.role is Role.WEIGHTS and one.size == 2 * tensor.size for one in maker.inputs)
    # The result comes last, and may happen to have the same size.
    if tensor not in [one for one in maker.outputs if one.size == tensor.size][:weights]:
        return 0
    # The block's end is not recorded. It usually has the loss, and no backward pass.
    return step.next_node(tensor.birth)
