from itertools import permutations

import pytest
import torch

from pytest_torchmem.simulation.kernels.layouts import layout_of


def kernels_put_channels_last(tensor):
    """Asks a real kernel, since the Python version of the rule is wrong in torch 2.9."""
    return torch.nn.functional.interpolate(tensor, size=7).stride(1) == 1


@pytest.mark.parametrize(
    "shape", [(2, 3, 4, 5), (2, 1, 4, 4), (2, 3, 1, 1), (2, 1, 1, 1), (2,) * 5]
)
def test_layouts_are_those_that_torchs_kernels_choose(shape):
    for order in permutations(range(len(shape))):
        whole = torch.zeros(shape).permute(order)
        for tensor in (whole, whole[:, :1], whole[..., ::2], whole[:1].expand_as(whole)):
            is_last = layout_of(tensor) != torch.contiguous_format
            assert is_last == kernels_put_channels_last(tensor)
