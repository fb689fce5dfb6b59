"""A mixture of experts, trained with accelerate."""

import torch
from accelerate import Accelerator
from transformers import MixtralConfig, MixtralForCausalLM

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2}
model = MixtralForCausalLM(MixtralConfig(**sizes, output_router_logits=True, use_cache=False))
print(model.num_parameters())
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.randint(32000, (8, 256)), batch_size=2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch, labels=batch).loss)
        optimizer.step()
        optimizer.zero_grad()
print(torch.cuda.max_memory_allocated())
