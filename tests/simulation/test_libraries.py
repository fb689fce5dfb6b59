"""transformers and accelerate inside a simulation."""

import accelerate
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn

from pytest_torchmem import MeasurementError, measure, simulate
from tests.simulation.test_agreement import SMALL
from tests.support.sizes import F32


def llama():
    config = transformers.LlamaConfig(intermediate_size=64, **SMALL)
    return transformers.LlamaForCausalLM(config).cuda()


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9}])
def test_generate_runs_to_its_full_length_as_the_error_advises(options):
    with simulate():
        model, ids = llama(), torch.randint(500, (2, 16), device="cuda")
        with pytest.raises(MeasurementError, match="eos_token_id=None and an attention_mask"):
            model.generate(ids, max_new_tokens=3, **options)
        advice = {"eos_token_id": None, "attention_mask": torch.ones_like(ids)}
        with measure() as step:
            output = model.generate(
                ids, max_new_tokens=3, return_dict_in_generate=True, **advice, **options
            )
    assert output.sequences.shape == (2, 16 + 3)
    layers, positions, width = 2, 2 * (16 + 2), 64
    assert step.retained == 2 * layers * positions * width * F32 + output.sequences.nbytes


@pytest.mark.parametrize("gpu", ["cuda", "cpu"])
def test_experts_run_in_fp32_under_autocast(gpu):
    config = transformers.MixtralConfig(num_key_value_heads=4, intermediate_size=64, **SMALL)
    with simulate(gpu):
        model, ids = transformers.MixtralForCausalLM(config), torch.randint(500, (2, 16))
        with measure() as step:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(ids, labels=ids).loss
            loss.backward()
    assert step.gradients == model.num_parameters() * F32


@pytest.mark.skipif(torch.cuda.is_available(), reason="accelerate would find the GPU")
@pytest.mark.parametrize("made_before", [False, True])
def test_accelerate_is_named_when_it_finds_no_gpu(made_before, request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    early = made_before and accelerate.Accelerator(mixed_precision="fp16")
    with simulate():
        model = (early or accelerate.Accelerator(mixed_precision="fp16")).prepare(nn.Linear(4, 4))
        with measure() as step:
            model(torch.ones(4))
    (note,) = (note for note in step.notes if note.code == "library-saw-no-gpu")
    assert note.startswith("accelerate looked for a GPU")
