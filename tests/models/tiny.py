"""A small model of every family that `patch` takes."""

import copy
import functools
import threading
from unittest import mock

import pytest
import torch
import transformers

import prefillkit
from prefillkit.models import versions
from prefillkit.ops.runtime.library import cpu
from prefillkit.ops.runtime.library.selection import backend_for
from tests.models.qwen3_5 import tiny
from tests.models.qwen3_5.tiny import CLOSE, logits

needs_deepseek = pytest.mark.skipif(
    versions.series(transformers.__version__) < (5, 26),
    reason="prefillkit takes DeepSeek-V4 from transformers 5.26",
)
DEEPSEEK = pytest.param("DeepseekV4", marks=needs_deepseek)
FAMILIES = [*tiny.FAMILIES, DEEPSEEK]
BOTH = ["Qwen3_5", DEEPSEEK]
#: So that a short prompt has a window to slide, and blocks to choose among.
_CHANGES = {
    "LaraMini": {
        "layer_types": ["linear_attention", "sliding_attention", "full_attention"],
        "sliding_window": 6,
    },
    "Qwen4": {"indexer_budget": 16, "indexer_n_heads": 32},
}


def build(family="Qwen3_5", **changes):
    if family != "DeepseekV4":
        return tiny.build(family, **_CHANGES.get(family, {}) | changes)
    from tests.distributed import deepseek

    return deepseek.build(**changes).requires_grad_()


stock = functools.cache(build)


def patched(family="Qwen3_5", *, strict=True, **changes):
    return prefillkit.patch(copy.deepcopy(build(family, **changes)), strict=strict)


def ids(*shape, seed=1):
    return torch.randint(1, 90, shape, generator=torch.Generator().manual_seed(seed))


def alone(model, tokens, lengths):
    """The logits of a packed row's sequences, each from a call of its own."""
    return torch.cat([logits(model, part) for part in tokens.split(lengths, 1)], 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, **CLOSE)


def fused_calls(call):
    """How often the delta rule or sparse attention runs."""
    with torch.profiler.profile() as profile:
        call()
    kernels = ("prefillkit::_gated_delta", "prefillkit::_sparse_attention")
    return sum(
        event.name().startswith(kernels) for event in profile.profiler.kineto_results.events()
    )


def largest_allocation(call):
    """A kernel's workspace counts only past 16 MiB, which is more than its bounded rounds take."""
    own = mock.patch.object(backend_for(torch.device("cpu")), "_kept", threading.local())
    with own, mock.patch.object(cpu, "_KEPT_BYTES", 16 << 20):
        with torch.profiler.profile():  # Which replays nothing, so this makes the workspace.
            prefillkit.ops.causal_attention(*torch.ones(3, 1, 1, 1, 16))
        with torch.profiler.profile(profile_memory=True) as profile:
            call()
    return max(event.nbytes() for event in profile.profiler.kineto_results.events())


def seeing(family="Qwen3_5"):
    """The multimodal class, with a rope in which an image's rows and columns matter."""
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
    rope |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    text = tiny.SIZES | tiny.SETTINGS[family] | {"rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
    torch.manual_seed(0)
    cls = getattr(transformers, f"{family}ForConditionalGeneration")
    return cls(cls.config_class(text_config=text, vision_config=vision, image_token_id=96)).eval()
