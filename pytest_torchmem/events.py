"""What a recorder tells the analysis: plain values, in the order in which things happened.

Events come in chunks, which are lists. A chunk may end inside a `Scope`, but not in an operator.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeAlias

from pytest_torchmem.notes import Note

LayerSetting: TypeAlias = bool | int | float | str | list["LayerSetting"] | None


class Allocate(NamedTuple):
    device: str
    address: int
    size: int


class UnseenAllocate(NamedTuple):
    """Made where the profiler does not look, as on another thread, so it brings its own origin."""

    device: str
    address: int
    size: int
    operator: str
    line: "SourceLine | None"


class Free(NamedTuple):
    """Has no size, because torch may report that of an earlier allocation at the same address."""

    device: str
    address: int


@dataclass(frozen=True, eq=False, slots=True)
class Storage:
    """The memory behind a tracked tensor. Compared by identity, because addresses are reused."""

    device: str
    address: int
    size: int


class AllocatorState(NamedTuple):
    """The state of a caching allocator, after the event that changed it."""

    device: str
    overhead: int
    """Allocated beyond what `Allocate` events have asked for: rounding, and cuBLAS's workspaces."""
    reserved: int


class BytesSent(NamedTuple):
    """A collective was given inputs of this size."""

    device: str
    size: int


class Read(NamedTuple):
    """An operator is given this much of the storage at this address. It comes before the operator.

    A size of 0 only marks the moment, for advice: it adds nothing to the note on untracked tensors.
    """

    device: str
    address: int
    size: int


COPY_OR_VIEW = frozenset(
    f"aten::{name}" for name in ("to", "type_as", "contiguous", "reshape", "reshape_as", "flatten")
)
"""These operators read their input only if they allocate."""


class StorageDied(NamedTuple):
    """A tracked storage was freed. For one that is older than the block, no `Free` is reported."""

    storage: Storage


class Role(Enum):
    """Why a storage is tracked. One with several roles counts under the first."""

    WEIGHTS = "weights"
    BUFFERS = "buffers"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    TRACKED = "tracked"


STATE_ROLES = (Role.WEIGHTS, Role.BUFFERS, Role.GRADIENTS, Role.OPTIMIZER)
"""The model's and the optimizer's state. Each of these roles is also a figure."""


class Holder(NamedTuple):
    """A module or an optimizer in one role, such as the gradients of layer 3."""

    owner: int
    """The number of the module or the optimizer."""
    role: Role
    layer: int | None


class Holdings(NamedTuple):
    """All the storages that these holders have now, in place of those that they had before."""

    storages: Mapping[Holder, tuple[Storage, ...]]

    @property
    def devices(self) -> set[str]:
        return {storage.device for held in self.storages.values() for storage in held}


class LayerSeen(NamedTuple):
    """Describes a module. It is sent again if the description changes."""

    layer: int
    class_name: str
    children: tuple[tuple[str, int], ...]
    settings: Mapping[str, LayerSetting]


class LayerPassedIn(NamedTuple):
    """The user passed this module to ``measure``."""

    layer: int


class OutermostCall(NamedTuple):
    """A module is called from outside all others."""

    layer: int
    inputs: tuple[tuple[str, str], ...]
    """The name of each tensor, with its dtype and shape."""
    size: int
    """The elements of all those."""
    modes: tuple[tuple[str, str], ...]

    @staticmethod
    def usual(mode: str) -> str | None:
        return {"gradient mode": "on", "mode": "train()", "autocast": "off"}.get(mode)


class GradientMode(NamedTuple):
    """A module is called in another gradient mode than its caller was."""

    layer: int
    mode: str


class SetupFact(NamedTuple):
    """Something else about how the step is set up, such as its optimizer."""

    key: str
    value: str
    is_constant: bool = False
    """It is told once, and holds for all steps."""


class Arguments(NamedTuple):
    """The arguments of a call, with each tensor replaced by its shape."""

    positional: tuple[Any, ...]
    keywords: Mapping[str, Any] = {}
    device: str = "cpu"
    sparse: bool = False
    needs_output: bool = True
    """Whether the call allocates if it runs. It does not in place, with ``out=`` or on meta."""


class Operator(NamedTuple):
    """An operator starts."""

    name: str
    sequence: int = -1
    """The sequence number of the next node that autograd makes, if this operator may make one."""
    arguments: Arguments | None = None


class BackwardNode(NamedTuple):
    """A node of the backward pass starts."""

    name: str
    sequence: int = -1


class End(NamedTuple):
    """The innermost `Operator` or `BackwardNode` ends."""


class Abort(NamedTuple):
    """Checkpointing has recomputed all that it needs, and stops the current operator."""


class Scope(Enum):
    """A kind of Python call that changes how the events inside it are counted."""

    MODULE = auto()
    BACKWARD = auto()
    OPTIMIZER = auto()
    CLOSURE = auto()
    RECOMPUTATION = auto()
    COMPILER = auto()
    GARBAGE_COLLECTION = auto()
    IMPORT = auto()
    FLOP_RULE = auto()


class Enter(NamedTuple):
    scope: Scope
    layer: int | None = None
    """For `Scope.MODULE`."""
    call: tuple[Hashable, Arguments] | None = None
    """For `Scope.FLOP_RULE`: what was called, and with what. Without it, `Flops` will follow."""
    module: str = ""
    """For `Scope.IMPORT`."""


class Leave(NamedTuple):
    scope: Scope
    returned: tuple[Storage, ...] | None = None
    """What a ``forward`` that was called directly returns. Its locals are not yet freed."""


class Flops(NamedTuple):
    """What a formula from torch's ``register_flop_formula`` gave, or ``None`` if it failed."""

    operator: str
    device: str
    flops: int | None


class DependsOn(NamedTuple):
    """torch chose a kernel by these facts about the machine, and another gives other figures."""

    facts: Mapping[str, str]


class SourceLine(NamedTuple):
    """The line of user code that is running from now on."""

    filename: str
    lineno: int


class Timestamp(NamedTuple):
    """The time of the next event. Only ``profile_layers`` asks for these."""

    nanoseconds: int
    is_overhead: bool = False
    """Whether the recorder itself spent the time since the last `Timestamp`."""


class KernelTime(NamedTuple):
    """The innermost operator kept the accelerator busy for this long."""

    nanoseconds: int


class ProcessGrowth(NamedTuple):
    """How far the process has grown since the step began. Each field is a figure."""

    rss: int
    gpu_process: int | None


class StepEnd(NamedTuple):
    """A part of a whole program ends. Only ``torchmem run`` records these."""

    name: str


class LineSample(NamedTuple):
    """The memory of the process as a traced line starts or, with no line, as the block ends."""

    line: SourceLine | None
    rss: int
    gpu_process: int | None
    gpu_total: int | None
    resumed: bool
    """The line had called a traced function, and now goes on."""


_Memory: TypeAlias = Allocate | Free | AllocatorState | BytesSent | Read | StorageDied | Holdings
_Position: TypeAlias = Operator | BackwardNode | End | Abort | Enter | Leave | SourceLine
_Reading: TypeAlias = Timestamp | KernelTime | Flops | DependsOn | ProcessGrowth | LineSample
_Program: TypeAlias = UnseenAllocate | StepEnd
_Setup: TypeAlias = LayerSeen | LayerPassedIn | OutermostCall | GradientMode | SetupFact
Event: TypeAlias = _Memory | _Position | _Reading | _Program | _Setup | Note


class Emit(Protocol):
    """Adds events to a recording, after all that has run so far."""

    def __call__(self, *events: Event) -> None: ...
