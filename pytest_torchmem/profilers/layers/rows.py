"""The rows of a layer profile."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from operator import add

from pytest_torchmem.figures import FLOP_PARTS
from pytest_torchmem.recording.shared_profiler import PROFILER

_NANOSECOND = 1e-9
CPU_TIME, DEVICE_TIME, CPU_MEMORY, DEVICE_MEMORY, FLOPS = _KINDS = range(5)
OFFSETS = {phase: index * len(_KINDS) for index, phase in enumerate(FLOP_PARTS)}
"""A list of amounts has each kind once per phase, from these positions on."""


def no_amounts() -> list[int]:
    return [0] * (len(_KINDS) * len(OFFSETS))


def summed(first: list[int], second: list[int]) -> list[int]:
    return list(map(add, first, second))


class CostTree:
    """What was charged to a layer or an operator itself, and to the operators that it called."""

    __slots__ = ("_total", "calls", "operators", "own")

    def __init__(self) -> None:
        self.calls = 0
        self.own = no_amounts()
        self.operators: dict[str, CostTree] = defaultdict(CostTree)
        self._total: list[int] | None = None

    @classmethod
    def merged(cls, parts: list["CostTree"]) -> "CostTree":
        if len(parts) == 1:
            return parts[0]
        whole, operators = cls(), defaultdict(list)
        for part in parts:
            whole.calls += part.calls
            whole.own = summed(whole.own, part.own)
            for name, operator in part.operators.items():
                operators[name].append(operator)
        whole.operators = {name: cls.merged(calls) for name, calls in operators.items()}
        return whole

    def with_operators(self) -> list[int]:
        """Its amounts with those of its operators. Call it only once recording has ended."""
        if self._total is None:
            self._total = self.own
            for operator in self.operators.values():
                self._total = summed(self._total, operator.with_operators())
        return self._total


class Cost:
    """Seconds, bytes allocated and FLOPs. A ``self_`` figure leaves out what is nested."""

    def __init__(self, own: list[int], total: list[int], used_device: bool) -> None:
        self._own, self._total, self._used_device = own, total, used_device
        self.cpu_time = _of(total, CPU_TIME) * _NANOSECOND
        self.self_cpu_time = _of(own, CPU_TIME) * _NANOSECOND
        is_timed = used_device and PROFILER.devices["cuda"].runs_kernels
        self.device_time = _of(total, DEVICE_TIME) * _NANOSECOND if is_timed else None
        self.self_device_time = _of(own, DEVICE_TIME) * _NANOSECOND if is_timed else None
        self.cpu_memory, self.self_cpu_memory = _of(total, CPU_MEMORY), _of(own, CPU_MEMORY)
        self.device_memory = _of(total, DEVICE_MEMORY) if used_device else None
        self.self_device_memory = _of(own, DEVICE_MEMORY) if used_device else None
        self.flops, self.self_flops = _of(total, FLOPS), _of(own, FLOPS)

    def __repr__(self) -> str:
        shown = (name for name in vars(self) if name.endswith(("time", "memory", "flops")))
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)}' for n in shown)})"


class ProfileRow(Cost):
    """A layer or an operator, over all its calls."""

    def __init__(
        self,
        parts: list[CostTree],
        own: list[int],
        total: list[int],
        used_device: bool,
        calls: int,
        class_name: str | None = None,
    ) -> None:
        super().__init__(own, total, used_device)
        self._parts = parts
        self.calls = calls
        self.class_name = class_name

    @cached_property
    def operators(self) -> Mapping[str, "ProfileRow"]:
        return {
            name: ProfileRow([tree], tree.own, tree.with_operators(), self._used_device, tree.calls)
            for name, tree in CostTree.merged(self._parts).operators.items()
        }

    @property
    def forward(self) -> Cost:
        return self._during("flops_forward")

    @property
    def backward(self) -> Cost:
        return self._during("flops_backward")

    @property
    def flops_forward(self) -> int:
        return self.forward.flops

    @property
    def flops_backward(self) -> int:
        return self.backward.flops

    def _during(self, phase: str) -> Cost:
        part = slice(OFFSETS[phase], OFFSETS[phase] + len(_KINDS))
        return Cost(self._own[part], self._total[part], self._used_device)


def _of(amounts: list[int], kind: int) -> int:
    return sum(amounts[kind :: len(_KINDS)])
