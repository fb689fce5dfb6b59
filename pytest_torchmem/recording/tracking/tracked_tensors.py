"""The tracked modules, optimizers and tensors, and which storages each holds.

Everything is held weakly: a model that the block drops must die when it would have without us.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from pytest_torchmem import events, notes
from pytest_torchmem.events import Emit, Event, Holder, Role, Storage
from pytest_torchmem.recording.tracking import optimizers
from pytest_torchmem.recording.tracking.fsdp import FsdpParameters
from pytest_torchmem.recording.tracking.layer_settings import settings_of
from pytest_torchmem.recording.tracking.storages import StorageTracker
from pytest_torchmem.torch_compat.modes import without_torch_function
from pytest_torchmem.torch_compat.modules import own_buffers, own_children
from pytest_torchmem.torch_compat.tensors import fix_weakref, unwrap
from pytest_torchmem.torch_compat.torchscript import constants_of


@dataclass(eq=False)
class Owner:
    """A module or an optimizer, or the tensors that the user passed by themselves."""

    number: int
    get: Callable[[], Any]
    layer: int | None = None
    # Not read from the module, which may die while its graph still collects their gradients.
    parameters: list["weakref.ref[torch.Tensor]"] = field(default_factory=list)
    children: tuple[tuple[str, int], ...] | None = None
    state_holders: set[Holder] = field(default_factory=set)
    is_classified: bool = False
    """For an optimizer: the modules that own its parameters have had time to show up, so any other
    parameters can now be classified as weights or master copies."""

    def live_parameters(self) -> list[torch.Tensor]:
        found = (reference() for reference in self.parameters)
        return [fix_weakref(tensor) for tensor in found if tensor is not None]


class TrackedTensors:
    """Scans modules and optimizers at chosen moments, and emits `Holdings` for what has changed."""

    def __init__(self, storages: StorageTracker, emit: Emit) -> None:
        self.storages, self._emit = storages, emit
        self._fsdp = FsdpParameters()
        self._numbers = itertools.count()
        self._known: dict[int, Owner] = {}
        self._with_parameters: dict[Owner, None] = {}
        self._optimizers: list[Owner] = []
        self._parameter_owners: dict[int, list[Owner]] = defaultdict(list)
        self._held: dict[Holder, tuple[Storage, ...]] = {}
        self._changed: dict[Holder, tuple[Storage, ...]] = {}
        self._layer_events: list[Event] = []

    def find(self, value: object) -> Owner | None:
        owner = self._known.get(id(value))
        return owner if owner is not None and owner.get() is value else None

    def has(self, tensor: torch.Tensor) -> bool:
        with without_torch_function():
            return self.storages.is_watched(tensor)

    def track(self, tracked: Iterable[object]) -> None:
        tensors = []
        with self._emitting_changes():
            for value in tracked:
                if isinstance(value, torch.Tensor):
                    tensors.append(value)
                elif isinstance(value, nn.Module):
                    self._layer_events.append(events.LayerPassedIn(self._scan_tree(value).number))
                else:
                    self._scan_optimizer(self._owner_of(value))
            owner = Owner(next(self._numbers), lambda: None)
            self._hold_weights(owner, [t for t in tensors if isinstance(t, nn.Parameter)])
            self._hold(Holder(owner.number, Role.TRACKED, None), [*tensors, *_gradients(tensors)])

    def update_module(self, module: nn.Module) -> Owner:
        with self._emitting_changes():
            return self._scan_tree(module)

    def update_optimizer(self, optimizer: object, *, stepped: bool) -> None:
        with self._emitting_changes():
            owner = self._owner_of(optimizer)
            owner.is_classified |= stepped
            self._scan_optimizer(owner)

    def update_gradients(self) -> None:
        with self._emitting_changes():
            for owner in self._optimizers:
                if not owner.is_classified:
                    owner.is_classified = True
                    self._scan_optimizer(owner)
            for owner in list(self._with_parameters):
                self._scan_gradients(owner)

    def update_gradients_of(self, values: Iterable[object]) -> None:
        """Scans the gradients of those values that are tracked parameters."""
        with self._emitting_changes():
            for value in values:
                for owner in self._parameter_owners.get(id(value), ()):
                    self._scan_gradients(owner)

    def update_all(self) -> None:
        with self._emitting_changes():
            for key, owner in list(self._known.items()):
                if (value := owner.get()) is None:
                    del self._known[key]
                elif owner.layer is not None:
                    self._scan_module(owner, value)
            for owner in self._optimizers:
                owner.is_classified = True
                self._scan_optimizer(owner)
        self.update_gradients()

    def drop_references_to(self, tensor: torch.Tensor) -> None:
        """Drops our weak references to a parameter. The next scan of its owner renews them."""
        for owner in self._parameter_owners.pop(id(tensor), ()):
            owner.parameters = [ref for ref in owner.parameters if ref() is not tensor]

    def close(self) -> None:
        for owner in self._with_parameters:
            owner.parameters.clear()

    @contextmanager
    def _emitting_changes(self) -> Iterator[None]:
        """Changes are emitted together, so that no figure counts half of a replacement."""
        with without_torch_function():
            yield
        if self._changed or self._layer_events:
            self._emit(*self._layer_events, events.Holdings(self._changed))
            self._changed, self._layer_events = {}, []

    def _owner_of(self, value: object) -> Owner:
        owner = self.find(value)
        if owner is None:
            # An optimizer with __slots__ cannot be held weakly.
            get = weakref.ref(value) if hasattr(value, "__weakref__") else lambda: value
            owner = self._known[id(value)] = Owner(next(self._numbers), get)
            if isinstance(value, nn.Module):
                owner.layer = owner.number
            else:
                self._optimizers.append(owner)
        return owner

    def _hold(self, holder: Holder, tensors: list[torch.Tensor]) -> bool:
        storages = self.storages.storages_of(tensors) if tensors else ()
        if storages == self._held.get(holder, ()):
            return False
        self._held[holder] = self._changed[holder] = storages
        return True

    def _hold_weights(
        self, owner: Owner, parameters: list[torch.Tensor], constants: Iterable[torch.Tensor] = ()
    ) -> bool:
        if [id(reference()) for reference in owner.parameters] != list(map(id, parameters)):
            owner.parameters = [weakref.ref(parameter) for parameter in parameters]
            self._with_parameters[owner] = None
            for parameter in parameters:
                self._parameter_owners[id(parameter)].append(owner)
        self._hold(Holder(owner.number, Role.GRADIENTS, owner.layer), _gradients(parameters))
        return self._hold(
            Holder(owner.number, Role.WEIGHTS, owner.layer), [*parameters, *constants]
        )

    def _scan_gradients(self, owner: Owner) -> None:
        parameters = owner.live_parameters()
        gradients = _gradients(parameters)
        self._hold(Holder(owner.number, Role.GRADIENTS, owner.layer), gradients)
        if not parameters:
            self._with_parameters.pop(owner, None)
        elif not gradients:
            # Perhaps an average of a model: never called, yet given new ``data`` at every step.
            self._hold(Holder(owner.number, Role.WEIGHTS, owner.layer), parameters)

    def _scan_tree(self, root: nn.Module) -> Owner:
        seen = set()
        waiting = [root]
        while waiting:
            module = waiting.pop()
            if id(module) not in seen:
                seen.add(id(module))
                waiting += self._scan_module(self._owner_of(module), module)
        return self._owner_of(root)

    def _scan_module(self, owner: Owner, module: nn.Module) -> list[nn.Module]:
        named = own_children(module)
        children = tuple((name, self._owner_of(child).number) for name, child in named)
        # functional_call swaps in computed tensors. Those are activations; the weights stay.
        parameters, gathered = self._fsdp.parameters_of(module)
        computed = any(unwrap(tensor).grad_fn for tensor in parameters)
        changed = not computed and self._hold_weights(owner, parameters, constants_of(module))
        buffers = own_buffers(module)
        self._hold(Holder(owner.number, Role.BUFFERS, owner.layer), buffers)
        self._hold(Holder(owner.number, Role.TRACKED, owner.layer), gathered)
        if changed or children != owner.children:
            owner.children = children
            is_scripted = isinstance(module, torch.jit.ScriptModule)
            kind = (is_scripted and getattr(module, "original_name", None)) or type(module).__name__
            settings = settings_of(module, parameters)
            self._layer_events.append(events.LayerSeen(owner.number, kind, children, settings))
        if any(type(value) is torch.ScriptObject for value in vars(module).values()):
            self._emit(notes.PACKED_WEIGHTS)
        return [child for _, child in named]

    def _modules_owning(self, parameter: object) -> list[Owner]:
        return [
            owner
            for owner in self._parameter_owners.get(id(parameter), ())
            if owner.layer is not None and any(ref() is parameter for ref in owner.parameters)
        ]

    def _scan_optimizer(self, owner: Owner) -> None:
        parameters, state_by_parameter = optimizers.parameters_and_state(owner.get())
        unowned = []
        modules: dict[Owner, None] = {}
        for parameter in parameters:
            owning = self._modules_owning(parameter)
            modules.update(dict.fromkeys(owning))
            if not owning:
                unowned.append(parameter)
        for module in modules:
            self._scan_gradients(module)

        state: dict[Holder, list[torch.Tensor]] = {holder: [] for holder in owner.state_holders}
        for key, tensors in state_by_parameter:
            for layer in [module.layer for module in self._modules_owning(key)] or [None]:
                state.setdefault(Holder(owner.number, Role.OPTIMIZER, layer), []).extend(tensors)
        masters = bool(unowned) and owner.is_classified and self._are_master_copies(unowned)
        if masters:
            state[Holder(owner.number, Role.OPTIMIZER, None)] += unowned
        owner.state_holders = set(state)
        for holder, tensors in state.items():
            self._hold(holder, tensors)
        self._hold_weights(owner, unowned if owner.is_classified and not masters else [])
        self._hold(Holder(owner.number, Role.TRACKED, None), [*unowned, *_gradients(unowned)])

    def _are_master_copies(self, unowned: list[torch.Tensor]) -> bool:
        stepped = {
            id(parameter)
            for owner in self._optimizers
            for parameter in optimizers.parameters_and_state(owner.get())[0]
        }
        unstepped = {
            id(parameter): parameter
            for owner in self._with_parameters
            if owner.layer is not None
            for parameter in owner.live_parameters()
            if parameter.requires_grad and id(parameter) not in stepped
        }
        return optimizers.are_master_copies(unowned, list(unstepped.values()))


def _gradients(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [grad for tensor in tensors if tensor.is_leaf and (grad := tensor.grad) is not None]
