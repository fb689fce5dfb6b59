"""Counts a program's optimizer steps."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from pytest_torchmem.torch_compat.whole_program import outside_dynamo

_PATIENCE = 10
"""A GAN's generator steps once for several of its critic's, and takes its memory only then."""


class OptimizerSteps:
    """A step of the program is over when each of its optimizers has made one.

    A wrapper's ``step`` that only accumulates gradients, as accelerate's does, is no step.
    """

    def __init__(self, on_step: Callable[[], None]) -> None:
        self.count = 0
        self._on_step = on_step
        self._made_by: Any = WeakIdKeyDictionary()
        self._has_torch_optimizer = False

    def install(self) -> None:
        construct = Optimizer.__init__

        @wraps(construct)
        def __init__(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            self._has_torch_optimizer = True
            self._made_by[optimizer] = self.count

        Optimizer.__init__ = __init__  # type: ignore[method-assign,assignment]
        register_optimizer_step_post_hook(outside_dynamo(lambda *call: self._after_step(call[0])))

    def after_other_optimizer(self) -> None:
        """For a program whose optimizers are none of torch's, nor subclasses of those."""
        if not self._has_torch_optimizer:
            self.count += 1
            self._on_step()

    def lagging(self) -> list[str]:
        """The classes of the optimizers that we gave up waiting for."""
        return sorted({type(one).__name__ for one, n in self._made_by.items() if n < self.count})

    def _after_step(self, optimizer: Optimizer) -> None:
        made = self._made_by[optimizer] = self._made_by.get(optimizer, self.count) + 1
        have_all = all(n > self.count for n in self._made_by.values())
        if have_all or made >= (self.count + 1) * _PATIENCE:
            self.count += 1
            self._on_step()
