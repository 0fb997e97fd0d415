"""Small models with gated delta layers, on random weights."""

import copy

import pytest
import torch
import transformers

import prefillkit
from prefillkit.models import versions
from prefillkit.models.caches import CACHE_KEYWORD

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
DENSE = {"intermediate_size": 64}
QWEN4 = {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 128,
    "indexer_compress_ratio": 4,
}
#: Embeddings of n-grams, which have a convolution and states of their own in the layer's cache.
NGRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "eos_token_id": 0}
SETTINGS = {
    "Qwen3_5": DENSE,
    "Qwen3_5Moe": EXPERTS,
    "Qwen3Next": EXPERTS,
    "Qwen4": DENSE | QWEN4,
    "Qwen4Moe": EXPERTS | QWEN4 | NGRAMS,
    "Qwen4Exp": EXPERTS | QWEN4 | {"output_gate_type": "sigmoid"},
    "LaraMini": EXPERTS | DENSE,
    "OlmoHybrid": DENSE | {"eos_token_id": None},
}
FAMILIES = [
    pytest.param(
        family,
        marks=pytest.mark.skipif(
            not hasattr(transformers, f"{family}ForCausalLM"),
            reason=f"this transformers has no {family}",
        ),
    )
    for family in SETTINGS
]
#: One for each way of projecting.
LAYOUTS = ["Qwen3_5", "Qwen3Next", "OlmoHybrid"]
#: One layer of each kind from Qwen3.5-0.8B.
TRUE_SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.02,
}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
rolls_back = pytest.mark.skipif(
    versions.series(transformers.__version__) < (5, 25),
    reason="transformers cannot roll a recurrent state back before 5.25",
)


def build(family="Qwen3_5", seed=0, **changes):
    torch.manual_seed(seed)
    cls = getattr(transformers, f"{family}ForCausalLM")
    model = cls(cls.config_class(**SIZES | SETTINGS[family] | changes)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # Heads that remember for hundreds of tokens, so that a broken carry shows.
            parameter.data = torch.logspace(-3, 0, len(parameter)).log()
    return model


def pair(*arguments, **options):
    stock = build(*arguments, **options)
    return stock, prefillkit.patch(copy.deepcopy(stock))


def ids(*shape):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(1))


def kernel_calls(call):
    """How often the convolution and the delta rule run."""
    with torch.profiler.profile() as profile:
        call()
    kernels = ("prefillkit::_conv1d", "prefillkit::_gated_delta")
    return sum(
        event.name().startswith(kernels) for event in profile.profiler.kineto_results.events()
    )


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def logits(model, tokens, cache=None, **options):
    return model(tokens, **{CACHE_KEYWORD: cache}, **options).logits


def assert_runs(model, expected, kernels=4):
    """On `ids(1, 20)`, the model gives these logits through this many fused kernels."""
    check = lambda: torch.testing.assert_close(logits(model, ids(1, 20)), expected, **CLOSE)  # noqa: E731
    assert kernel_calls(check) == kernels


def loss(model, **options):
    return model(ids(2, 70), labels=ids(2, 70), **options).loss


def gradients(model, value=None):
    """Of `value`, or else of `loss`, for each weight that gets one."""
    model.zero_grad()
    (loss(model) if value is None else value).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys() and any(map(torch.any, expected.values()))
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= 1e-4 * gradient.norm(), name
