"""On a real or a virtual GPU, the figures add up to those of torch's allocator."""

import pytest
import torch
import transformers
from torch import nn

from pytest_torchmem import measure
from tests.support.allocator import older_cuda_tensors

pytestmark = pytest.mark.cuda

SIZES = {"num_hidden_layers": 2, "num_attention_heads": 16, "hidden_size": 2048}


def language_model(config):
    model = transformers.AutoModelForCausalLM.from_config(config)
    tokens = torch.randint(1000, (2, 512))
    return model, {"input_ids": tokens, "labels": tokens}


def classifier(config):
    model = transformers.AutoModelForImageClassification.from_config(config)
    return model, {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.randint(2, (8,))}


def checkpointed():
    model, batch = MODELS["llama"]()
    model.gradient_checkpointing_enable()
    return model, batch


class Recurrent(nn.LSTM):
    def forward(self, x):
        return {"loss": super().forward(x)[0].square().mean()}


MODELS = {
    "llama": lambda: language_model(transformers.LlamaConfig(num_key_value_heads=4, **SIZES)),
    "checkpointed llama": checkpointed,
    "gpt2": lambda: language_model(transformers.GPT2Config(n_layer=2)),
    "mixtral": lambda: language_model(transformers.MixtralConfig(intermediate_size=1024, **SIZES)),
    "vit": lambda: classifier(transformers.ViTConfig(num_hidden_layers=2)),
    "resnet": lambda: classifier(transformers.ResNetConfig(depths=[1, 1, 1, 1])),
    "lstm": lambda: (Recurrent(1024, 1024, 2), {"x": torch.randn(64, 32, 1024)}),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_peak_and_workspace_are_max_memory_allocated(name, autocast):
    before = older_cuda_tensors()
    with torch.device("cuda"):
        model, batch = MODELS[name]()
    optimizer = torch.optim.AdamW(model.train().parameters())
    torch.cuda.reset_peak_memory_stats()
    with measure(model, optimizer, batch) as step:
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
    assert step.peak + step.workspace == torch.cuda.max_memory_allocated() - before
    assert step.reserved <= torch.cuda.max_memory_reserved()
    assert step.weights == sum(parameter.nbytes for parameter in model.parameters())
    assert (step.retained, step.devices["cpu"].flops) == (loss.nbytes, 0)


def test_tensors_that_are_freed_between_operators_are_not_retained():
    with measure() as step:
        for _ in range(8):
            tensor = torch.empty(2**20, device="cuda")
            del tensor
    assert (step.peak, step.retained) == (4 * 2**20, 0)


def test_a_storage_that_is_resized_outside_any_operator_counts():
    with measure() as step:
        tensor = torch.empty(256, device="cuda")
        tensor.untyped_storage().resize_(2**20)
    assert (step.peak, step.retained) == (2**20 + 256 * 4, 2**20)
