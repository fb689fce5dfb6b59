import pytest
import torch

import pytest_torchmem
from pytest_torchmem import MeasurementError, measure

MODEL = torch.nn.Linear(2, 2)
BLOCKS = {
    "measure": (),
    "simulate": (),
    "profile_lines": (),
    "profile_layers": (MODEL,),
    "capture_activations": (MODEL,),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_opening_a_block_again_is_a_clear_error(name):
    block = getattr(pytest_torchmem, name)(*BLOCKS[name])
    with block:
        pass
    with pytest.raises(MeasurementError, match="Make a new one for each `with`"), block:
        pass


def test_opening_a_block_inside_itself_leaves_it_running():
    block = measure()
    with block as step:
        with pytest.raises(MeasurementError, match="opened before"), block:
            pass
        torch.empty(1000)
    assert step.peak == 4000


def test_a_block_decorates_a_function_for_any_number_of_calls():
    @pytest_torchmem.simulate()
    def allocated():
        tensor = torch.empty(1024, device="cuda")
        return torch.cuda.memory_allocated() - tensor.nbytes

    assert [allocated(), allocated()] == [0, 0]
