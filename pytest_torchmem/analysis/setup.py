"""Gathers how a step was set up: its inputs, modes, optimizers and kernels.

These are no figures. A baseline keeps them so that a failure can say which of them has changed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from pytest_torchmem.analysis.origins import CallPath
from pytest_torchmem.events import GradientMode, OutermostCall, Scope, SetupFact

_MOST_MODELS = 4
_ATTENTION, _RECURRENT, _ENCODER = "attention kernel", "recurrent kernel", "encoder kernel"
_FACTS_OF_OPERATORS = {
    "aten::_scaled_dot_product_flash_attention": (_ATTENTION, "flash"),
    "aten::_scaled_dot_product_flash_attention_for_cpu": (_ATTENTION, "flash"),
    "aten::_scaled_dot_product_efficient_attention": (_ATTENTION, "memory-efficient"),
    "aten::_scaled_dot_product_cudnn_attention": (_ATTENTION, "cuDNN"),
    "aten::_scaled_dot_product_attention_math": (_ATTENTION, "math"),
    "aten::_safe_softmax": (_ATTENTION, "math"),
    "aten::_native_multi_head_attention": (_ATTENTION, "native"),
    "aten::_transformer_encoder_layer_fwd": (_ENCODER, "fused"),
    "aten::mkldnn_rnn_layer": (_RECURRENT, "oneDNN"),
    "aten::_cudnn_rnn": (_RECURRENT, "cuDNN"),
}
_PRODUCTS, _SOFTMAX = ("aten::bmm", "aten::baddbmm"), "aten::_softmax"
WATCHED_OPERATORS = frozenset((*_FACTS_OF_OPERATORS, *_PRODUCTS, _SOFTMAX))
_EAGER = "eager (matmul and softmax)"
_COUNTED = {Scope.BACKWARD: "backward passes", Scope.OPTIMIZER: "optimizer steps"}


class SetupFacts:
    """Of several steps, it keeps the largest inputs and the highest counts."""

    def __init__(self) -> None:
        self._constant: dict[str, str] = {}
        self.clear()

    def clear(self) -> None:
        """Forgets the warm-up."""
        self._values: dict[str, set[str]] = defaultdict(set)
        self._calls: dict[int, list[OutermostCall]] = {}
        self._gradient_modes: dict[int, set[str]] = defaultdict(set)
        self._counts: Counter[Scope] = Counter()
        self._most: Counter[Scope] = Counter()
        self._product_in: CallPath | None = None
        self._softmax_in: CallPath | None = None

    def begin_step(self) -> None:
        self._most |= self._counts
        self._counts = Counter()

    def add(self, fact: SetupFact) -> None:
        if fact.is_constant:
            self._constant[fact.key] = fact.value
        else:
            self._values[fact.key].add(fact.value)

    def add_call(self, call: OutermostCall) -> None:
        """Keeps a model's largest call in each mode."""
        calls = self._calls.setdefault(call.layer, [])
        for index, known in enumerate(calls):
            if known.modes == call.modes:
                calls[index] = max(known, call, key=lambda one: one.size)
                return
        calls.append(call)

    def add_gradient_mode(self, event: GradientMode) -> None:
        self._gradient_modes[event.layer].add(event.mode)

    def enter(self, scope: Scope) -> None:
        """For a scope that is inside none of its kind."""
        if scope is Scope.RECOMPUTATION:
            self.saw_checkpoint()
        elif scope in _COUNTED:
            self._counts[scope] += 1

    def saw_checkpoint(self) -> None:
        self._values["checkpointing"].add("on")

    def start_operator(self, name: str, path: CallPath, outermost: str) -> None:
        """For one of `WATCHED_OPERATORS`, outside backward passes."""
        if fact := _FACTS_OF_OPERATORS.get(name):
            self._values[fact[0]].add(fact[1])
            self._product_in = None
        elif "attention" in outermost or "transformer" in outermost:
            return
        elif name == _SOFTMAX:
            self._softmax_in = self._product_in
        elif self._softmax_in is path:
            # A layer has made a batched product, a softmax, and now another product.
            self._values[_ATTENTION].add(_EAGER)
            self._product_in = self._softmax_in = None
        else:
            self._product_in, self._softmax_in = path, None

    def named(self, names: Mapping[int, str], roots: Mapping[int, int]) -> dict[str, str]:
        """``roots`` gives the model that each layer is a part of."""
        facts = self._constant | {key: _joined(values) for key, values in self._values.items()}
        facts |= {_COUNTED[scope]: str(n) for scope, n in (self._most | self._counts).items()}
        first_called: dict[int, list[OutermostCall]] = {}
        for layer, calls in self._calls.items():
            if layer in names:
                first_called.setdefault(roots[layer], calls)
        for root, calls in list(first_called.items())[:_MOST_MODELS]:
            of = f" of {names[root]}" if names[root] else ""
            facts |= {key + of: value for key, value in _facts_of(calls)}
        # Reentrant checkpointing runs each block with gradients off.
        if "checkpointing" not in facts:
            for layer, modes in self._gradient_modes.items():
                if layer in names:
                    facts[f"gradient mode in {names[layer]}"] = _joined(modes)
        return facts


def _facts_of(calls: list[OutermostCall]) -> Iterator[tuple[str, str]]:
    for name, description in max(calls, key=lambda call: call.size).inputs:
        yield f"input {name}", description
    modes: dict[str, set[str]] = defaultdict(set)
    for call in calls:
        for key, value in call.modes:
            modes[key].add(value)
    for key, values in modes.items():
        # A baseline leaves out what is as usual.
        if values != {OutermostCall.usual(key)}:
            yield key, _joined(values)


def _joined(values: set[str]) -> str:
    return " and ".join(sorted(values))
