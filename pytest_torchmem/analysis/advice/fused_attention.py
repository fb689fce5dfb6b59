"""``fused-attention``: attention writes out its n by n scores."""

from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version
from math import prod

from pytest_torchmem.analysis.advice.attention_calls import COPIES, AttentionCall, attention_calls
from pytest_torchmem.analysis.advice.lifetimes import NodeRun, Phase, StepLifetimes, TensorSpan
from pytest_torchmem.analysis.advice.replay import Interval, Replay, Rewrite
from pytest_torchmem.analysis.advice.saved_tensors import dropout_masks
from pytest_torchmem.analysis.advice.wording import at_line, is_in_transformers, layers_named
from pytest_torchmem.gpus import Gpu
from pytest_torchmem.measurement import Advice

_FP32 = 4
_AMPERE = (8, 0)


def attention_advice(step: StepLifetimes, replay: Replay, gpu: Gpu | None) -> Iterator[Advice]:
    groups: dict[object, list[AttentionCall]] = defaultdict(list)
    recomputed = []
    for call in attention_calls(step):
        run = call.first.run
        if run.phase is Phase.BACKWARD:
            recomputed.append(call)
        elif _has_fused_kernel(step, call, gpu):
            # One switch changes all of a library's layers, and one edit all that run a line.
            key = is_in_transformers([run]) or (run.module and step.class_of(run.module), run.line)
            groups[key].append(call)
    for calls in groups.values():
        rewrite = Rewrite()
        for call in calls:
            _fuse(step, call, rewrite)
        by_shape = {call.shape: call for call in calls}
        for call in recomputed:
            if call.shape in by_shape:
                _fuse_recomputed(call, by_shape[call.shape], rewrite)
        yield Advice("fused-attention", replay.saving(rewrite), _text(step, calls))


def _has_fused_kernel(step: StepLifetimes, call: AttentionCall, gpu: Gpu | None) -> bool:
    if step.is_on_cpu:
        return call.first.inner == call.second.columns
    is_old = gpu is not None and gpu.capability < _AMPERE
    if call.item_size > _FP32 or (is_old and _is_bfloat16(step, call)):
        return False
    # transformers passes grouped heads on as they are, and at first only flash took those.
    is_grouped = any(_unrepeated(one, call) is not one for one in _operands(call))
    if is_grouped and (is_old or call.item_size == _FP32):
        return tuple(map(int, version("torch").split(".")[:2])) >= (2, 14)
    return True


def _is_bfloat16(step: StepLifetimes, call: AttentionCall) -> bool:
    if (module := call.first.run.module) is None:
        return False
    if (autocast := module.modes.get("autocast", "off")) != "off":
        return autocast.startswith("bfloat16")
    layers = (step.layers[one.layer] for one in (module, *module.callees))
    return any(layer.settings.get("dtype") == "bfloat16" for layer in layers)


def _fuse(step: StepLifetimes, call: AttentionCall, rewrite: Rewrite) -> None:
    first, second, operators, scores, _ = call
    nodes = [node for run in operators for node in run.nodes]
    backward_end = max((node.end for node in nodes), default=0)
    kept_until = max(one.death for one in scores)
    if nodes:
        kept_until = backward_end if any(one.freed_by for one in scores) else 0
    elif not any(run.adds_to_graph for run in operators):
        kept_until = 0

    gone = [*scores, *_copies(call), *_masks(call)]
    means = (run for one in scores for run in one.readers if run.start > second.run.end)
    gone += (one for run in means for one in run.outputs)
    sizes = {one.size for one in scores if one.size > prod(call.shape)}
    made = (one for node in nodes for one in step.born_in(node.start, node.end))
    gone += (one for one in made if one.size in sizes and one.death <= backward_end)
    for tensor in gone:
        rewrite.remove(tensor)

    for operand in _operands(call):
        if (original := _unrepeated(operand, call)) is not operand:
            rewrite.remove(operand)
        if _is_cast(operand, call):
            until = max(kept_until, second.run.end)
            rewrite.added.append(Interval(first.start, until, original.size // 2))
        else:
            rewrite.keep_until(original, kept_until)
    # Its backward holds the output's gradient while it makes the three others.
    if nodes and (gradient := _output_gradient(call, nodes)):
        rewrite.keep_until(gradient, backward_end)
    # Its backward needs its output, which takes no copy to transpose, and a sum for each row.
    copies = [one for run in call.output.readers if run.name in COPIES for one in run.outputs]
    rewrite.keep_until(copies[0] if copies else call.output, kept_until)
    rewrite.added.append(Interval(second.start, kept_until, _FP32 * first.batch * first.rows))


def _output_gradient(call: AttentionCall, nodes: list[NodeRun]) -> TensorSpan | None:
    freed = (one for node in nodes for one in node.freed if one.size == call.output.size)
    start = min(node.start for node in nodes)
    return max(
        (one for one in freed if call.output.birth < one.birth < start),
        key=lambda one: one.birth,
        default=None,
    )


def _fuse_recomputed(call: AttentionCall, original: AttentionCall, rewrite: Rewrite) -> None:
    """What a backward pass reads is not recorded, so the operands are those of the first run."""
    gone = [*call.scores, *_copies(call)]
    for tensor in gone:
        rewrite.remove(tensor)
    operands = _operands(original)
    sizes = [(_unrepeated(one, original).size, _is_cast(one, original)) for one in operands]
    more = sum(size // 2 if is_cast else size for size, is_cast in sizes)
    # An operand that the products did not have to copy is saved already.
    first, second = call.first, call.second
    elements = (first.rows + first.columns) * first.inner + second.inner * second.columns
    copied = sum(one.size for one in _copies(call) if one.size < call.scores[0].size)
    more -= max(0, first.batch * elements * call.item_size - copied)
    rewrite.added.append(Interval(second.run.end, max(one.death for one in gone), more))


def _operands(call: AttentionCall) -> list[TensorSpan]:
    """The storages of the query, the keys and the values."""
    return list(dict.fromkeys(chain[-1] for chain in _operand_chains(call)))


def _copies(call: AttentionCall) -> list[TensorSpan]:
    """A product copies operands that are not dense. A fused kernel takes them as they are."""
    made = [*call.first.run.outputs, *call.second.run.outputs]
    made += (one for chain in _operand_chains(call) for one in chain[:-1])
    return [one for one in dict.fromkeys(made) if one is not call.output]


def _operand_chains(call: AttentionCall) -> Iterator[list[TensorSpan]]:
    """Each operand, and what it is a copy of. A simulation shows a product's copies apart."""
    for run in (call.first.run, call.second.run):
        for tensor in run.inputs:
            if tensor.is_from_forward and tensor not in call.scores:
                chain = [tensor]
                while (maker := chain[-1].maker) and maker.name in (
                    "aten::clone",
                    "aten::_to_copy",
                ):
                    if (
                        maker.line != run.line
                        or not maker.inputs
                        or not maker.inputs[0].is_from_forward
                    ):
                        break
                    chain.append(maker.inputs[0])
                yield chain


def _masks(call: AttentionCall) -> Iterator[TensorSpan]:
    _, rows, columns = call.shape
    for run in call.operators[1:-1]:
        for tensor in run.inputs:
            is_square = tensor.is_from_forward and not tensor.size % (rows * columns)
            is_bias = tensor.maker and tensor.maker.adds_to_graph
            if is_square and tensor.size < call.scores[0].size and not is_bias:
                yield tensor


def _unrepeated(operand: TensorSpan, call: AttentionCall) -> TensorSpan:
    """The keys or values before transformers has repeated them for each head of the query."""
    maker = operand.maker
    if maker and maker.name in COPIES and is_in_transformers([call.first.run]):
        return next((one for one in maker.inputs if one.size < operand.size), operand)
    return operand


def _is_cast(operand: TensorSpan, call: AttentionCall) -> bool:
    """Autocast would halve it for the fused kernel too."""
    first, module = call.first, call.first.run.module
    if module is None or module.modes.get("autocast", "off") == "off":
        return False
    sizes = (first.batch * length * first.inner * _FP32 for length in (first.rows, first.columns))
    return operand.size in sizes


def _text(step: StepLifetimes, calls: list[AttentionCall]) -> str:
    call = max(calls, key=lambda one: one.scores[0].size)
    run, (_, rows, columns) = call.first.run, call.shape
    modules = [one.first.run.module for one in calls if one.first.run.module]
    layers = f" in {layers_named(step, modules)}" if modules else ""
    fault = f"Attention writes out scores of {rows} by {columns}{layers}{at_line(run.own_line)}"
    if call.is_math_kernel:
        fault += ", as `scaled_dot_product_attention` takes its math kernel"
        remedy = (
            "Allow it a fused one, which needs tensors of four dimensions, as many key heads as "
            "query heads, and no mask that needs a gradient"
        )
    elif is_in_transformers([run]):
        remedy = 'Load the model with `attn_implementation="sdpa"`'
    elif run.module and step.class_of(run.module) == "MultiheadAttention":
        remedy = "Call it with `need_weights=False`"
    else:
        remedy = (
            "Use `F.scaled_dot_product_attention` on tensors of four dimensions, with "
            "`is_causal=True` in place of a causal mask"
        )
    if not (step.is_on_cpu and dropout_masks(call.operators)):
        return f"{fault}. {remedy}; you then no longer get the attention weights."
    remedy = "Set" if call.is_math_kernel else f"{remedy}, and set"
    return (
        f"{fault}. {remedy} attention's dropout to 0, since the CPU's fused kernel has none; that "
        "changes the training."
    )
