"""Real architectures in small configurations. Each builder gives a model and its loss function.

They are wide enough for the allocator's rounding not to matter, and shallow enough to run quickly.
"""

from functools import partial

import torch
import transformers
from torch import nn

BATCH, TOKENS, WIDTH, HEADS, WORDS = 8, 512, 1024, 8, 8192
ENCODER = {
    "num_hidden_layers": 2,
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "intermediate_size": 2 * WIDTH,
}
TEXT = ENCODER | {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": WIDTH // HEADS}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
TWO_STACKS = {"vocab_size": WORDS, "d_model": WIDTH, "decoder_start_token_id": 0}
BART = TWO_STACKS | {
    f"{stack}_{key}": value
    for stack in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": HEADS, "ffn_dim": 2 * WIDTH}.items()
}


def tokens():
    # Random ones would have values on the virtual GPU only, and models look for padding in them.
    return (torch.arange(BATCH * TOKENS) % 1000 + 3).view(BATCH, TOKENS)


def floats(*shape):
    return torch.randn(shape)


def pretrained(task, kind, inputs, **config):
    model = getattr(transformers, f"AutoModelFor{task}").from_config(
        transformers.AutoConfig.for_model(kind, **config)
    )
    batch = inputs()
    return model, lambda cast: model(**{name: cast(one) for name, one in batch.items()}).loss


def text():
    return dict.fromkeys(("input_ids", "labels"), tokens())


def padded_text():
    return text() | {"attention_mask": (torch.arange(TOKENS) < 500).long().repeat(BATCH, 1)}


def images():
    return {"pixel_values": floats(32, 3, 224, 224), "labels": torch.arange(32) % 2}


def masks():
    return {"pixel_values": floats(8, 3, 256, 256), "labels": torch.zeros(8, 256, 256).long()}


def speech():
    return {"input_features": floats(BATCH, 80, 3000), "labels": tokens()[:, :128].contiguous()}


def causal(kind, config, inputs=text, **more):
    return partial(pretrained, "CausalLM", kind, inputs, **config | more)


def masked(kind, config=TEXT, inputs=text, **more):
    return partial(pretrained, "MaskedLM", kind, inputs, **config | more)


def classifier(kind, **config):
    return partial(pretrained, "ImageClassification", kind, images, **config)


def from_torchvision(name):
    import torchvision

    model, batch = torchvision.models.get_model(name), floats(32, 3, 224, 224)
    return model, lambda cast: model(cast(batch)).logsumexp(1).mean()


def unet():
    import diffusers

    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    model = diffusers.UNet2DModel(block_out_channels=(128, 256), layers_per_block=1, **blocks)
    noise, times = floats(16, 3, 64, 64), torch.arange(16)
    return model, lambda cast: nn.functional.mse_loss(model(cast(noise), times).sample, cast(noise))


def torch_transformer():
    model, batch = nn.Transformer(WIDTH, HEADS, 1, 1), floats(TOKENS, BATCH, WIDTH)
    return model, lambda cast: model(cast(batch), cast(batch)).square().mean()


def lora():
    import peft

    model, loss = causal("llama", GROUPED)()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")), loss


def checkpointed():
    model, loss = causal("llama", GROUPED, use_cache=False)()
    model.gradient_checkpointing_enable()
    return model, loss


ARCHITECTURES = {
    "Llama": causal("llama", GROUPED),
    "Mistral": causal("mistral", GROUPED, sliding_window=128),
    "Qwen2": causal("qwen2", GROUPED, padded_text),
    "Qwen3": causal("qwen3", GROUPED),
    "Gemma 2": causal("gemma2", GROUPED),
    "Gemma 3": causal("gemma3_text", GROUPED),
    "Phi": causal("phi", TEXT),
    "Phi-3": causal("phi3", TEXT),
    "OLMo 2": causal("olmo2", TEXT),
    "StarCoder2": causal("starcoder2", GROUPED),
    "Cohere": causal("cohere", TEXT),
    "GPT-2": causal("gpt2", TEXT),
    "GPT-J": causal("gptj", TEXT),
    "GPT-NeoX": causal("gpt_neox", TEXT),
    "OPT": causal("opt", TEXT, ffn_dim=2 * WIDTH, word_embed_proj_dim=WIDTH),
    "BLOOM": causal("bloom", TEXT),
    "Falcon": causal("falcon", TEXT),
    "Mixtral": causal("mixtral", EXPERTS, num_local_experts=4),
    "Qwen3-MoE": causal("qwen3_moe", EXPERTS, num_experts=4, moe_intermediate_size=WIDTH),
    "BERT": masked("bert", inputs=padded_text),
    "RoBERTa": masked("roberta", max_position_embeddings=TOKENS + 2),
    "ALBERT": masked("albert"),
    "DeBERTa-v2": masked("deberta-v2", relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "ModernBERT": masked("modernbert", cls_token_id=1, sep_token_id=2),
    "T5": partial(pretrained, "Seq2SeqLM", "t5", text, num_layers=1, **TWO_STACKS),
    "BART": partial(pretrained, "Seq2SeqLM", "bart", text, **BART),
    "Whisper": partial(pretrained, "SpeechSeq2Seq", "whisper", speech, pad_token_id=0, **BART),
    "ViT": classifier("vit", **ENCODER),
    "DINOv2": classifier("dinov2", **ENCODER),
    "Swin": classifier("swin", depths=[2, 1], num_heads=[3, 6]),
    "ConvNeXt": classifier("convnext", depths=[1, 1, 1, 1]),
    "SegFormer": partial(pretrained, "SemanticSegmentation", "segformer", masks, depths=[1] * 4),
    "ResNet-18": partial(from_torchvision, "resnet18"),
    "MobileNetV3": partial(from_torchvision, "mobilenet_v3_small"),
    "diffusion U-Net": unet,
    "nn.Transformer": torch_transformer,
    "Llama with LoRA": lora,
    "Llama with checkpoints": checkpointed,
}
PRECISIONS = "fp32", "bf16", "autocast"


def training_peaks(name, precision):
    """``max_memory_allocated()`` of forward and backward, and then of clipping and AdamW."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    with torch.device("cuda"):
        model, loss_of = ARCHITECTURES[name]()
    model.train().to("cuda", dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
        loss = loss_of(lambda one: one.to(dtype) if one.is_floating_point() else one)
    loss.backward()
    peaks = [torch.cuda.max_memory_allocated()]
    torch.cuda.reset_peak_memory_stats()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return [*peaks, torch.cuda.max_memory_allocated()]
