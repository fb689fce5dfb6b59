"""What the tests of ``profile_graph`` share."""

import torch
from torch import nn

from pytest_torchmem import measure
from pytest_torchmem.recording.tracking.containers import tensors_in


class Lambda(nn.Module):
    """``function(self, x)`` as a model, with ``parts`` as its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))


def measure_for_real(model, *args, **kwargs):
    """The step that ``profile_graph`` describes, on real tensors."""
    with measure(model, tensors_in((args, kwargs))) as step:
        output = model(*args, **kwargs)
        outputs = tensors_in(output, opens=lambda value: True)
        if wanted := [y for y in outputs if y.requires_grad]:
            torch.autograd.backward(wanted, [y.new_ones(()).expand_as(y) for y in wanted])
    return step


def flops_of(result):
    return result.flops_forward, result.flops_backward


def by_name(graph):
    return {node.name: node for node in graph.nodes}
