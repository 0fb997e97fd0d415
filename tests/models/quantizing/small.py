"""Small models of each way in which transformers holds a matrix."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prefillkit.models.linear.int8 import Int8Weight
from tests.models import tiny

#: No width is a multiple of 64.
_SIZES = {"vocab_size": 97, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES |= {"initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
_LLAMA = {"intermediate_size": 80, "num_key_value_heads": 1}
_ROUTED = _LLAMA | {"num_local_experts": 2, "num_experts_per_tok": 2}
_OTHERS = {
    "llama": _LLAMA | {"attention_bias": True, "tie_word_embeddings": True},
    "gpt2": {},  # Conv1D
    "falcon": {},  # A subclass of Linear
    "mamba": {},  # Reads its Linears' weights
    "mixtral": _ROUTED,  # Its checkpoints have other names
    "gpt_oss": _ROUTED | {"head_dim": 16},  # Transposed and interleaved experts with biases
}
#: So that rounding changes no choice of an expert or a block.
_ALL_CHOSEN = {"Qwen3_5Moe": {"num_experts_per_tok": 4, "num_key_value_heads": 2}}
_ALL_CHOSEN["DeepseekV4"] = {"num_experts_per_tok": 4, "index_topk": 8}
KINDS = ["Qwen3_5", "Qwen3_5Moe", tiny.DEEPSEEK, *_OTHERS]


def build(kind="Qwen3_5"):
    if kind not in _OTHERS:
        return tiny.build(kind, **_ALL_CHOSEN.get(kind, {}))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | _OTHERS[kind]))
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.3)
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(tiny.ids(2, 24)).logits


def error(actual, expected):
    """The median over tokens, since one may have been sent to another expert."""
    return ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def int8_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, Int8Weight)]


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


no_warnings = pytest.mark.filterwarnings("error:prefillkit")
