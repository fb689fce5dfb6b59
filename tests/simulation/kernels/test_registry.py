import pytest

from pytest_torchmem.simulation.kernels.registry import KERNELS
from pytest_torchmem.torch_compat.dispatcher import find_operator, is_composite


@pytest.mark.parametrize("name", KERNELS)
def test_an_entry_names_an_operator_that_torch_has(name):
    """A mistyped entry would never be looked up."""
    operator, kernel = find_operator(name), KERNELS[name]
    assert operator is not None
    if kernel.compose or kernel.adds_in_place:
        assert is_composite(getattr(operator, kernel.overload))
