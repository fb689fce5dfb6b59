"""The work that would give a storage its values, kept so that it can be done later.

A history never changes, so a copy can refer to the history of its source whatever happens to that.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_torchmem.programs.host_weights.pages import FilePlace, Pages

_SEED_BYTES = 8


class Geometry(NamedTuple):
    """Which view of its storage a tensor is."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def on(self, pages: Pages) -> Tensor:
        return pages.tensor(self.dtype).as_strided(self.shape, self.stride, self.offset)


class PastTensor(NamedTuple):
    """An operand, as it was when its operator was called."""

    history: "History"
    geometry: Geometry


class DeferredCall(NamedTuple):
    """A call that writes to one view of the storage."""

    function: Callable[..., object]
    arguments: Mapping[str, Any]
    """By name. A `Geometry` stands for the view that is written."""
    random_state: Tensor | None
    sources: tuple["History", ...]

    def run(self, pages: Pages) -> None:
        arguments = {name: _resolved(value, pages) for name, value in self.arguments.items()}
        if self.random_state is not None:
            arguments["generator"] = torch.Generator().set_state(self.random_state)
        self.function(**arguments)


class History:
    """Zeros or part of a file, and the calls that have written to that since."""

    def __init__(
        self, size: int, place: FilePlace | None = None, calls: tuple[DeferredCall, ...] = ()
    ) -> None:
        self.size, self.place, self.calls = size, place, calls
        self.is_blank = place is None and not calls
        sources = {source for call in calls for source in call.sources}
        self.depth: int = 1 + max((source.depth for source in sources), default=0)
        self.cost: int = 0 if self.is_blank else size + sum(source.cost for source in sources)
        """About how many bytes of memory it takes to do the work."""
        self._result: Pages | None = None

    def then(self, call: DeferredCall) -> "History":
        return History(self.size, self.place, (*self.calls, call))

    def replay(self, pages: Pages) -> None:
        """Runs CPU operators, on pages that hold what the history starts from."""
        for call in self.calls:
            call.run(pages)

    def result(self) -> Pages:
        """Only to be read. It is kept, since each batch of a dataset asks for it."""
        if self._result is None:
            pages = Pages(self.size, self.place)
            self.replay(pages)
            self._result = pages
        return self._result


def _resolved(value: object, pages: Pages) -> object:
    if type(value) is Geometry:
        return value.on(pages)
    if type(value) is PastTensor:
        return value.geometry.on(value.history.result())
    return [_resolved(part, pages) for part in value] if type(value) is list else value


def split_off_state(generator: torch.Generator | None) -> Tensor:
    """The generator's state, for a deferred draw. The generator goes on with other numbers.

    To skip the numbers would take as long as to draw them, and to leave them would repeat them.
    """
    generator = generator or torch.default_generator
    state = generator.get_state()
    seed = int(torch.randint(2**32, (), generator=generator, device="cpu"))
    following = torch.Generator().manual_seed(seed).get_state()
    following[:_SEED_BYTES] = state[:_SEED_BYTES]  # What `initial_seed()` returns.
    generator.set_state(following)
    return state
