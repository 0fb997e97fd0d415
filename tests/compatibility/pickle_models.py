"""Runs on an earlier release: `pickle_models.py FILE FAMILY...`."""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import prefillkit

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_experts_per_tok": 1, "moe_intermediate_size": 16, "initializer_range": 0.1}
QWEN = {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
QWEN |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
QWEN |= {"intermediate_size": 32, "num_experts": 2}
V4 = {"compress_ratios": [4, 128], "head_dim": 64, "q_lora_rank": 16, "o_lora_rank": 16}
V4 |= {"o_groups": 1, "index_n_heads": 2, "n_routed_experts": 2, "num_hash_layers": 0}

torch.manual_seed(0)
torch.set_grad_enabled(False)
stored = []
for family in sys.argv[2:]:
    config = AutoConfig.for_model(family, **SIZES, **(V4 if family == "deepseek_v4" else QWEN))
    for dtype in (torch.float32, torch.float16):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        prompt = torch.randint(50, (1, 20))
        stored.append((model, prompt, model(prompt).logits))
        # It has run, as a user's has. More tokens would call a private kernel that is gone.
        prefillkit.patch(model)(prompt[:, :3])
torch.save(stored, sys.argv[1])
