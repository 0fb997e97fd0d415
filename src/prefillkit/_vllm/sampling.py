"""Two faults in how vLLM 0.32 and 0.33 verify drafts on a CPU without Triton."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor


def mend() -> None:
    if find_spec("vllm.utils.cpu_triton_utils"):
        sampler: Any = import_module("vllm.v1.sample.rejection_sampler")
        sampler.expand_batch_to_tokens = _for_each_draft
        sampler.apply_top_k_top_p = _truncate


def _for_each_draft(
    x: Tensor, cu_num_tokens: Tensor, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    """Each request's temperature, top-k or top-p. vLLM's own leaves its result uninitialised."""
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts)


def _truncate(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Any:
    """vLLM's own raises in a step that has no drafts, which ends the engine."""
    stock = import_module("vllm.v1.sample.ops.topk_topp_sampler").apply_top_k_top_p
    return stock(logits, k, p) if len(logits) else logits
