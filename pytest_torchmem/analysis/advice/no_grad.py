"""``no-grad``: a forward pass saves activations, and no backward pass follows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pytest_torchmem.analysis.advice.lifetimes import ModuleRun, OperatorRun, StepLifetimes
from pytest_torchmem.analysis.advice.replay import Interval, Replay, Rewrite
from pytest_torchmem.analysis.advice.saved_tensors import (
    cached_until,
    dropout_masks,
    possible_savers,
    results_of,
)
from pytest_torchmem.analysis.advice.variables import Variables
from pytest_torchmem.analysis.advice.wording import at_line, layers_named
from pytest_torchmem.events import Role, SourceLine
from pytest_torchmem.measurement import Advice

_RECURRENT = ("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu")


def no_grad_advice(step: StepLifetimes, replay: Replay, variables: Variables) -> Iterator[Advice]:
    if step.was_cut_short:
        return
    outermost = [module for module in step.modules if module.caller is None]
    calls = list(_without_backward(step, outermost))
    if not step.nodes:
        if recording := [run for run in step.operators if run.adds_to_graph]:
            rewrite = _without_graph(step, variables, step.operators)
            line = calls[0].own_line if calls else recording[0].own_line
            yield _advice(step, replay.saving(rewrite), calls, line)
        return
    by_line: dict[SourceLine | None, list[ModuleRun]] = defaultdict(list)
    for call in calls:
        by_line[call.own_line].append(call)
    for line, calls in by_line.items():
        operators = [run for call in calls for run in step.operators_in(call.start, call.end)]
        yield _advice(step, replay.saving(_without_graph(step, variables, operators)), calls, line)


def _without_backward(step: StepLifetimes, modules: Iterable[ModuleRun]) -> Iterator[ModuleRun]:
    """The outermost calls that add to autograd's graph, and none of whose nodes runs."""
    for module in modules:
        operators = step.operators_in(module.start, module.end)
        if any(run.nodes for run in operators):
            yield from _without_backward(step, module.callees)
        elif any(run.adds_to_graph for run in operators):
            yield module


def _without_graph(
    step: StepLifetimes, variables: Variables, operators: list[OperatorRun]
) -> Rewrite:
    rewrite = Rewrite()
    for tensor in (one for run in operators for one in run.outputs if one.is_from_forward):
        savers = possible_savers(tensor)
        if savers and not any(saver.nodes for saver in savers):
            rewrite.free_by(tensor, cached_until(step, tensor) or variables.dropped_at(tensor))
    # A mask that does not outlive dropout's kernel counts as workspace.
    for mask in dropout_masks(run for run in operators if run.name != "aten::bernoulli_"):
        rewrite.remove(mask)
    for run in operators:
        if run.name in _RECURRENT and run.adds_to_graph:
            # The gates of each time step go at once. Only each layer's output lasts.
            results = {one.size for one in results_of(run)}
            for tensor in run.outputs:
                if tensor.death > run.end and tensor.size not in results:
                    rewrite.remove(tensor)
    for module in step.modules:
        if operators[0].start <= module.end and module.start <= operators[-1].start:
            _take_fast_path(step, module, rewrite)
    return rewrite


def _take_fast_path(step: StepLifetimes, module: ModuleRun, rewrite: Rewrite) -> None:
    """In ``eval()`` and without gradients, torch's own self-attention is another kernel."""
    is_plain = module.modes.get("mode") == "eval()" and module.modes.get("autocast") == "off"
    is_torchs = step.class_of(module) == "MultiheadAttention"
    if not (is_plain and is_torchs and step.layers[module.layer].settings.get("batch_first")):
        return
    operators = step.operators_in(module.start, module.end)
    inputs = {one for run in operators for one in run.inputs if one.birth < module.start}
    calls = (call.event for run in operators for call in run.inner)
    fused = [one.arguments for one in calls if "_scaled_dot" in one.name and one.arguments]
    made = step.born_in(module.start, module.end)
    results = [one for one in made if any(run.start > module.end for run in one.readers)]
    if not (fused and results) or sum(one.role is not Role.WEIGHTS for one in inputs) > 1:
        return
    (*_, length, width), size = fused[0].positional[0], results[-1].size
    for tensor in made:
        if tensor is not results[-1]:
            rewrite.remove(tensor)
    # It splits the projections into a copy. On the CPU, it then writes out the scores.
    most = max(6 * size, 3 * size + (size * length // width if step.is_on_cpu else 0))
    rewrite.added.append(
        Interval(module.start, module.start + 1, most if step.is_on_cpu else 5 * size)
    )
    layer = module.caller
    if layer and step.class_of(layer) == "TransformerEncoderLayer":
        # Its activation works in place.
        hidden = sorted(step.born_in(module.end, layer.end), key=lambda one: one.size)[-2:]
        if hidden[0].size == hidden[1].size > size:
            rewrite.keep_until(hidden[0], rewrite.death_of(hidden[1]))
            rewrite.remove(hidden[1])


def _advice(
    step: StepLifetimes, saves: int, calls: list[ModuleRun], line: SourceLine | None
) -> Advice:
    what = f"The call of {layers_named(step, calls)}" if calls else "The code"
    return Advice(
        "no-grad",
        saves,
        f"{what}{at_line(line)} saves activations, and no backward pass follows. Put it under "
        "`with torch.no_grad():`, which costs nothing unless you need its gradients later.",
    )
