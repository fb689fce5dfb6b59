import sys

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16, device_map="cuda")
prompt = torch.ones(4, 512, dtype=torch.long, device="cuda")
tokens = model.generate(prompt, do_sample=True, top_p=0.9, min_new_tokens=8, max_new_tokens=8)
print(tuple(tokens.shape), torch.cuda.max_memory_allocated())
