"""Calls of operators that can be made on the virtual GPU and in a simulation alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_torchmem.virtual_gpu import autograd_threads


class Blank:
    """A tensor that is still to be made, with no values."""

    def __init__(self, *shape, dtype=torch.float32, requires_grad=False, layout="dense"):
        self.shape, self.dtype, self.requires_grad, self.layout = (
            shape,
            dtype,
            requires_grad,
            layout,
        )

    def but(self, **changes):
        fields = vars(self) | changes
        return Blank(*fields.pop("shape"), **fields)

    def make(self):
        shape, order = list(self.shape), list(range(len(self.shape)))
        if self.layout == "transposed":
            order.reverse()
        elif self.layout == "channels last" and len(shape) > 3:
            order.append(order.pop(1))
        elif self.layout == "sliced" and shape:
            shape[-1] += 8
        tensor = torch.empty_permuted(shape, order, dtype=self.dtype, device="cuda")
        if shape != list(self.shape):
            tensor = tensor[..., : self.shape[-1]].detach()
        return tensor.requires_grad_(self.requires_grad)

    def __repr__(self):
        marks = "*" * self.requires_grad + f" {self.layout}" * (self.layout != "dense")
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{marks}"


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple
    kwargs: dict

    def blanks(self):
        return [one for one in tree_leaves((self.args, self.kwargs)) if isinstance(one, Blank)]

    def map(self, change):
        return Call(self.function, *tree_map_only(Blank, change, (self.args, self.kwargs)))

    def in_layouts(self):
        """Itself, and with its tensors in each other layout that differs for them."""
        axes = max((len(blank.shape) for blank in self.blanks()), default=0)
        fewest = {"transposed": 2, "channels last": 4, "sliced": 2}
        others = [layout for layout, count in fewest.items() if axes >= count]
        return [self, *(self.map(lambda blank, to=to: blank.but(layout=to)) for to in others)]

    def memory(self):
        """The most that is allocated in the call, what stays, and the most in its backward pass.

        All include the inputs. The gradients have their layout, or are expanded as a sum's are.
        """
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before, made = torch.cuda.memory_allocated(), self.map(Blank.make)
        result = self.function(*made.args, **made.kwargs)
        figures = [torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()]
        outputs = [one for one in tree_leaves(result) if torch.is_tensor(one) and one.requires_grad]
        if outputs:
            layout = next((blank.layout for blank in self.blanks()), "dense")
            gradients = [
                Blank(dtype=one.dtype).make().expand_as(one)
                if layout == "sliced"
                else Blank(*one.shape, dtype=one.dtype, layout=layout).make()
                for one in outputs
            ]
            torch.cuda.reset_peak_memory_stats()
            try:
                torch.autograd.backward(outputs, gradients)
            finally:
                # After an error above all, its thread may hold these tensors into the next call.
                autograd_threads.wait_until_idle()
            figures.append(torch.cuda.max_memory_allocated())
        return [figure - before for figure in figures]

    def __repr__(self):
        name = getattr(self.function, "__name__", "")
        return f"{name}{self.args} {self.kwargs or ''}"[:300]


def call(function, *args, **kwargs):
    return Call(function, args, kwargs)
