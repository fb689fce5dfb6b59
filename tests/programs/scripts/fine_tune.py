"""LoRA with transformers' Trainer or trl's SFTTrainer: fine_tune.py MODEL trainer|sft bf16|4bit"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
)

folder, kind, precision = sys.argv[1:]
loading = {"dtype": torch.bfloat16}
if precision == "4bit":
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    loading |= {"quantization_config": quantization, "device_map": "auto"}
model = AutoModelForCausalLM.from_pretrained(folder, **loading)
lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
options = {"output_dir": "out", "per_device_train_batch_size": 2, "bf16": True, "report_to": []}
options |= {"gradient_accumulation_steps": 2, "logging_steps": 1}

if kind == "sft":
    from trl import SFTConfig, SFTTrainer

    texts = Dataset.from_dict({"text": ["a b " * 64] * 64})
    tokenizer = AutoTokenizer.from_pretrained(folder)
    trainer = SFTTrainer(
        model,
        SFTConfig(**options),
        train_dataset=texts,
        processing_class=tokenizer,
        peft_config=lora,
    )
else:
    if precision == "4bit":
        model = prepare_model_for_kbit_training(model)
        options["optim"] = "paged_adamw_8bit"
    tokens = Dataset.from_dict({"input_ids": [[1, 2] * 64] * 64, "labels": [[1, 2] * 64] * 64})
    trainer = Trainer(
        get_peft_model(model, lora), TrainingArguments(**options), train_dataset=tokens
    )
trainer.train()
