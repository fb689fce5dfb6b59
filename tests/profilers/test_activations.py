"""``capture_activations``."""

from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
import transformers
from torch import nn

from pytest_torchmem import capture_activations, measure
from tests.support.sizes import F32
from tests.support.workloads import encoder


def network():
    layers = OrderedDict(fc1=nn.Linear(8, 32), act=nn.ReLU(inplace=True), fc2=nn.Linear(32, 2))
    return nn.Sequential(layers)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_copies_equal_each_layer_run_by_hand_despite_in_place_changes(mode):
    model, batch = network(), torch.randn(4, 8)
    with capture_activations(model) as capture, mode():
        model(batch).zero_()
        model(batch + 1)
    x = batch
    for name, layer in model.named_children():
        assert torch.equal(capture.tensors[f"{name}.in.0"], x)
        x = layer(x.clone())
        assert torch.equal(capture.tensors[f"{name}.out.0"], x)
    assert torch.equal(capture.tensors["out.0"], x)
    assert not any(t.requires_grad or t.is_inference() for t in capture.tensors.values())
    assert capture.settings["fc1"]["out_features"] == 32
    assert capture.notes == ()


@dataclass
class Output:
    hidden: list
    label: str = "text"


class Nests(nn.Module):
    def forward(self, pair, *, mask, extra):
        return Output([pair[0], {"sum": pair[0] + pair[1]}])


def test_keywords_and_nested_containers():
    model, one, cycle = nn.ModuleDict({"nests": Nests()}), torch.ones(1), []
    cycle.append(cycle)
    for call in (model.nests, model.nests.forward):
        with capture_activations(model) as capture:
            call((one, one * 2), mask=one * 4, extra=cycle)
        assert {name: tensor.item() for name, tensor in capture.tensors.items()} == {
            "nests.in.0.0": 1,
            "nests.in.0.1": 2,
            "nests.in.mask": 4,
            "nests.out.hidden.0": 1,
            "nests.out.hidden.1.sum": 3,
        }


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"max_layers": 2}, ["fc1", "act"]),
        ({"include": "fc*"}, ["fc1", "fc2"]),
        ({"include": ["fc?"], "exclude": ["*1"], "max_layers": 1}, ["fc2"]),
        ({"exclude": "act"}, ["fc1", "fc2", ""]),
    ],
)
def test_choosing_layers(options, layers):
    model = network()
    with capture_activations(model, **options) as capture:
        model(torch.ones(1, 8))
    assert list(capture.settings) == layers
    assert len(capture.tensors) == 2 * len(layers)


class Pipeline:
    def __init__(self):
        self.text, self.parts = (
            nn.Linear(2, 2),
            {"denoiser": nn.Sequential(nn.Linear(2, 2), network())},
        )
        self.decoder, self.itself = nn.Tanh(), self

    def __call__(self, x):
        x = self.text(x) - self.text(-x)
        for _ in range(3):
            x = self.parts["denoiser"][0](x)
        return self.decoder(x)


@pytest.mark.parametrize("stop", [False, True])
def test_a_pipeline_and_its_first_step(stop):
    pipeline = Pipeline()
    with capture_activations(pipeline, stop_after_first_step=stop) as capture:
        result = pipeline(torch.ones(2))
    assert list(capture.settings) == ["text", "parts.denoiser.0"] + ([] if stop else ["decoder"])
    assert torch.equal(result, pipeline(torch.ones(2)))


def test_generation_by_a_model_from_transformers():
    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.arange(1, 6)[None]
    with capture_activations(model, stop_after_first_step=True) as capture:
        tokens = model.generate(prompt, min_new_tokens=3, max_new_tokens=3)
    assert tokens.shape == (1, 8)
    assert torch.equal(capture.tensors["in.input_ids"], prompt)
    hidden = capture.tensors["transformer.out.last_hidden_state"]
    torch.testing.assert_close(hidden, model.transformer(prompt).last_hidden_state)


def test_a_fused_path_stays_fused_and_its_children_are_noted():
    model = encoder(dropout=0.0).eval()
    with capture_activations(model) as capture, torch.no_grad():
        model(torch.ones(1, 4, 64))
    assert list(capture.settings) == ["layers.0", "layers.1", ""]
    assert "were not called" in capture.notes[0]


def test_a_measurement_around_it_does_not_count_the_copies():
    model, batch = network(), torch.ones(64, 8)
    with measure() as alone:
        model(batch)
    with measure() as around, capture_activations(model) as capture:
        model(batch)
    assert (around.peak, around.retained, len(capture.tensors)) == (alone.peak, 0, 8)


def test_under_vmap_it_copies_the_whole_batch():
    model, batch = network(), torch.randn(4, 8)
    with capture_activations(model) as capture:
        torch.vmap(model)(batch)
    torch.testing.assert_close(capture.tensors["fc1.out.0"], model.fc1(batch))


def test_the_inputs_of_a_layer_that_raises_are_kept():
    model = network()
    with pytest.raises(RuntimeError), capture_activations(model) as capture:
        model(torch.ones(1, 9))
    assert list(capture.tensors) == ["fc1.in.0", "in.0"]


def test_largest_and_save(tmp_path):
    model, path = network(), tmp_path / "capture.pt"
    with capture_activations(model, include="fc1") as capture:
        model(torch.randn(10, 8))
    assert capture.largest(1) == [("fc1.out.0", 10 * 32 * F32)]
    assert str(capture).splitlines()[1].split()[:4] == ["fc1.out.0", "[10,", "32]", "float32"]
    capture.save(path, max_size=10 * 40 * F32)
    with pytest.raises(ValueError, match=r"take 1.6 KiB, and max_size is 1.0 KiB"):
        capture.save(path, max_size="1 kib")
    torch.testing.assert_close(torch.load(path), capture.tensors)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("gpt2", {}, "holds none"),
        (network(), {"include": "fc"}, "Did you mean 'fc"),
        (network(), {"exclude": [nn.ReLU]}, "names or patterns"),
        (network(), {"max_layers": -1}, "whole number"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        capture_activations(model, **options)
