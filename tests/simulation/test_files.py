"""Data that is loaded to the GPU counts once, and saving never harms the file that is there."""

import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

from pytest_torchmem import MeasurementError, measure, simulate
from tests.support.sizes import F32, MiB

ARRAY = np.ones(MiB // F32, dtype="float32")
TENSOR = torch.from_numpy(ARRAY)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"whole": TENSOR, "part": TENSOR[:8]}, "weights.pt")
    torch.save(TENSOR, "old.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file({"whole": TENSOR}, "weights.safetensors")


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 4096}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def by_default_on_the_gpu():
    with torch.device("cuda"):
        return torch.tensor(ARRAY)


LOADS = {
    "load": lambda: torch.load("weights.pt", map_location="cuda"),
    "load, mapped": lambda: torch.load("weights.pt", {"cpu": "cuda:0"}, mmap=True),
    "load, by function": lambda: torch.load("weights.pt", lambda storage, _: storage.cuda()),
    "load, old format": lambda: torch.load("old.pt", torch.device("cuda")),
    "load, then move": lambda: torch.load("weights.pt", lambda storage, _: storage)["whole"].cuda(),
    "safetensors": lambda: safetensors.torch.load_file("weights.safetensors", device="cuda"),
    "safetensors, by index": lambda: safetensors.torch.load_file("weights.safetensors", device=0),
    "safetensors, then move": lambda: safetensors.torch.load_file("weights.safetensors")[
        "whole"
    ].cuda(),
    "tensor": lambda: torch.tensor(ARRAY, device="cuda"),
    "tensor, narrowed": lambda: torch.tensor(
        ARRAY.astype("float64"), dtype=torch.float32, device=0
    ),
    "tensor, by default": by_default_on_the_gpu,
    "as_tensor": lambda: torch.as_tensor(TENSOR, device="cuda"),
    "asarray": lambda: torch.asarray(ARRAY, device="cuda"),
    "to a tensor's device": lambda: TENSOR.to(torch.empty(0, device="cuda").device),
    "to a tensor": lambda: TENSOR.to(torch.empty(0, device="cuda")),
}


@pytest.mark.parametrize("name", LOADS)
def test_data_that_goes_to_the_gpu_counts_once(name):
    with simulate(), measure() as step:
        _loaded = LOADS[name]()
    assert (step.peak, step.retained, len(step.notes)) == (MiB, MiB, 1)


def test_a_checkpoint_that_stays_on_the_host_takes_nothing():
    with simulate(), measure() as step:
        _loaded = torch.load("weights.pt", map_location="cpu")
    assert step.peak == 0


@pytest.mark.parametrize("map_location", ["cuda", "cpu"])
def test_an_optimizer_resumes_with_its_state_on_the_gpu(map_location):
    def step(model, optimizer):
        model(torch.ones(512)).sum().backward()
        optimizer.step()

    model = nn.Linear(512, 512, bias=False)
    step(model, optimizer := torch.optim.Adam(model.parameters()))
    torch.save(optimizer.state_dict(), "adam.pt")
    with simulate():
        model = nn.Linear(512, 512, bias=False).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.load_state_dict(torch.load("adam.pt", map_location=map_location))
        with measure() as resumed:
            step(model, optimizer)
    assert resumed.optimizer == pytest.approx(2 * MiB, abs=F32)


def test_a_pretrained_model_is_loaded_straight_to_the_gpu():
    (model := llama()).save_pretrained("model")
    with simulate():
        loaded = transformers.LlamaForCausalLM.from_pretrained(
            "model", device_map="cuda", use_kernels=False
        )
        with measure(loaded) as step:
            pass
    assert step.weights == model.num_parameters() * F32


def test_the_factories_still_work_in_torchscript_and_with_a_default_device():
    def converted(x):
        return torch.as_tensor(x, dtype=torch.float16)

    with simulate():
        assert torch.jit.script(converted)(torch.ones(1)).dtype is torch.float16
    with torch.device("meta"):
        assert torch.tensor([1.0]).is_meta


def test_compiled_code_that_writes_through_a_pointer_raises():
    def constant():
        return torch.tensor([1.0])

    with simulate(), pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.jit.script(constant)()


SAVES = {
    "save": lambda model: torch.save(model.state_dict(), "weights.pt"),
    "old format": lambda model: torch.save(model, "old.pt", _use_new_zipfile_serialization=False),
    "safetensors": lambda model: safetensors.torch.save_model(model, "weights.safetensors"),
    "save_pretrained": lambda model: model.save_pretrained("."),
    "pickle": pickle.dumps,
}


@pytest.mark.parametrize("name", SAVES)
def test_saving_is_refused_before_any_file_is_touched(name, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with simulate(), pytest.raises(MeasurementError, match="cannot be saved"):
        SAVES[name](llama())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("zipped", [True, False])
def test_real_data_can_still_be_saved(zipped):
    with simulate():
        torch.save({"epoch": 3}, "state.pt", _use_new_zipfile_serialization=zipped)
    assert torch.load("state.pt") == {"epoch": 3}
