import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

unet = UNet2DConditionModel(
    sample_size=64,
    block_out_channels=(320, 640),
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    layers_per_block=1,
    cross_attention_dim=768,
)
vae = AutoencoderKL(
    block_out_channels=(128, 256),
    down_block_types=["DownEncoderBlock2D"] * 2,
    up_block_types=["UpDecoderBlock2D"] * 2,
)
scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
pipeline = StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False)
pipeline.to("cuda", torch.float16)
prompt = torch.randn(1, 77, 768, dtype=torch.float16, device="cuda")
result = pipeline(prompt_embeds=prompt, negative_prompt_embeds=prompt, num_inference_steps=2)
print(result.images[0].size, torch.cuda.max_memory_allocated())
