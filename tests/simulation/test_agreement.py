"""With CUDA's choices switched off, a simulation must match the real recorder."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from pytest_torchmem import measure, measure_steps, simulate
from tests.support import workloads
from tests.support.models import BlockMLP
from tests.support.sizes import F32, MiB, about
from tests.support.workloads import training

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64, "vocab_size": 500}


def language_model(build, **inputs):
    def loss(model, ids):
        return model(ids, labels=ids, **{name: make(ids) for name, make in inputs.items()}).loss

    return training(build(), torch.randint(3, 500, (4, 96)), loss=loss)


def llama(**inputs):
    config = transformers.LlamaConfig(num_key_value_heads=2, intermediate_size=172, **SMALL)
    return language_model(partial(transformers.LlamaForCausalLM, config), **inputs)


def llama_with_a_mask():
    return llama(attention_mask=torch.ones_like)


def llama_with_padding():
    return llama(attention_mask=lambda ids: (torch.arange(96) < 90).expand_as(ids).long())


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_head=4, n_embd=64, vocab_size=500)
    return language_model(partial(transformers.GPT2LMHeadModel, config))


def bert():
    config = transformers.BertConfig(intermediate_size=256, **SMALL)
    return language_model(partial(transformers.BertForMaskedLM, config))


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=500, decoder_start_token_id=0, **sizes)
    return language_model(partial(transformers.T5ForConditionalGeneration, config))


def opt():
    config = transformers.OPTConfig(ffn_dim=256, word_embed_proj_dim=64, **SMALL)
    return language_model(partial(transformers.OPTForCausalLM, config))


def vit():
    config = transformers.ViTConfig(image_size=64, patch_size=8, intermediate_size=256, **SMALL)
    model = transformers.ViTForImageClassification(config)
    return training(model, torch.randn(4, 3, 64, 64), loss=lambda m, x: m(x).logits.sum())


def reentrant_checkpoints():
    return training(BlockMLP(True, reentrant=True), torch.randn(512, 128, requires_grad=True))


def autocast():
    loss = torch.autocast("cpu")(lambda model, batch: model(batch).sum())
    return training(workloads.feed_forward(), torch.randn(512, 96), loss=loss)


def pooled_embeddings():
    def loss(model, ids):
        return model(ids)[:, ::2][torch.arange(8)].max(1).values.sum()

    return training(nn.Embedding(100, 256), torch.randint(100, (16, 128)), loss=loss)


MODELS = [
    workloads.mlp,
    workloads.checkpointed_mlp,
    workloads.cnn,
    workloads.gru,
    workloads.transformer,
    workloads.transformer_with_dropout,
    *(llama, llama_with_a_mask, llama_with_padding, gpt2, bert, t5, opt, vit),
    *(reentrant_checkpoints, autocast, pooled_embeddings),
]


def steady(build):
    step, tracked = build()
    return measure_steps(step, tracked, steps=1)


@pytest.mark.parametrize("build", MODELS)
def test_a_training_step(build):
    real = steady(build)
    with simulate("cpu"):
        predicted = steady(build)
    print(f"peak is off by {predicted.peak / real.peak - 1:+.2%}")
    assert predicted.peak == pytest.approx(real.peak, rel=0.01)
    # Each checkpoint keeps the state of the host's generator, which no operator makes.
    checkpoints = {workloads.checkpointed_mlp: 1, reentrant_checkpoints: 8}.get(build, 0)
    expected = real.activations - checkpoints * torch.get_rng_state().nbytes
    assert predicted.activations == pytest.approx(expected, rel=0.01)
    for figure in ("weights", "buffers", "gradients", "optimizer", "flops"):
        assert getattr(predicted, figure) == getattr(real, figure), figure
    assert [(name, layer.calls, layer.flops) for name, layer in predicted.layers.items()] == [
        (name, layer.calls, layer.flops) for name, layer in real.layers.items()
    ]


@pytest.mark.parametrize("gpu", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "select",
    [
        lambda x: x.gather(1, torch.zeros(1, 8, dtype=torch.long).expand(1024, 8)),
        lambda x: x[torch.arange(8)],
        lambda x: x.max(1).values,
    ],
    ids=["gather", "index", "max"],
)
def test_the_gradient_of_a_selection_is_made_once(gpu, select):
    with simulate(gpu):
        x = torch.randn(1024, 1024, requires_grad=True)
        with measure() as step:
            select(x).sum().backward()
    assert step.peak == pytest.approx(4 * MiB, rel=0.01)


@pytest.mark.parametrize("gpu", ["cpu", "cuda"])
def test_logsumexp_holds_a_whole_temporary(gpu):
    with simulate(gpu):
        x = torch.randn(1024, 1024)
        with measure() as step:
            x.logsumexp(1)
    assert step.peak == pytest.approx(4 * MiB + 2 * 1024 * F32, rel=0.001)


@pytest.mark.parametrize(
    "compute",
    [
        functional.mse_loss,
        partial(functional.mse_loss, reduction="none"),
        functional.smooth_l1_loss,
        functional.huber_loss,
        functional.soft_margin_loss,
        functional.binary_cross_entropy,
        functional.binary_cross_entropy_with_logits,
        lambda x, y: functional.fold(x, (17, 17), 2),
        lambda x, y: (x > y).sum(),
        lambda x, y: (x > y).nansum(dtype=torch.float32),
        lambda x, y: (x > y).mean(dtype=torch.float32),
        lambda x, y: (x > y).prod(0),
        lambda x, y: (x > y).cumsum(0),
        lambda x, y: x.cumprod(0, dtype=torch.float64),
    ],
)
def test_what_a_kernel_allocates_beyond_its_results_shape(compute):
    def figures():
        x, y = torch.rand(2, 256, 256)
        with measure() as step:
            _result = compute(x, y)
        return step.retained, step.peak, step.peak + step.workspace

    real = figures()
    with simulate("cpu"):
        assert figures() == pytest.approx(real, abs=64)


def test_a_convolution_copies_a_transposed_sequence():
    def peak():
        x, weight = torch.rand(4, 4096, 16).transpose(1, 2), torch.rand(16, 16, 1)
        with measure() as step:
            functional.conv1d(x, weight, stride=2)
        return step.peak, step.workspace

    real, real_workspace = peak()
    with simulate("cpu"):
        assert peak() == (real, MiB)
    assert real == MiB // 2
    assert real_workspace >= MiB


def test_a_sum_that_the_user_writes_is_not_taken_for_one_in_place():
    with simulate("cpu"), measure() as step:
        x = torch.empty(MiB // F32)
        x = x + x
    assert step.peak == about(2 * MiB)
