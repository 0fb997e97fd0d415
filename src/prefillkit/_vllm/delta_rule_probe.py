"""A few tiny steps of each kind through a linear-attention layer, for the start-up check."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import override_forward_context
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from .probes import random


def tiny_copy(layer: Any, dtype: torch.dtype) -> Any:
    """The layer with random weights and states of its own, and a few slots."""
    values = partial(random, device=layer.A_log.device)
    tiny = copy.copy(layer)
    conv1d = nn.Module()
    conv1d.weight = nn.Parameter(values(*layer.conv1d.weight.shape, dtype=dtype) / 2, False)
    conv1d.register_parameter("bias", None)
    layouts = zip(layer.get_state_shape(), (dtype, layer.get_state_dtype()[1]), strict=True)
    vars(tiny).update(
        conv1d=conv1d,
        kv_cache=[values(4 + layer.num_spec, *shape, dtype=kind) for shape, kind in layouts],
        # A slow decay, so that the states matter.
        A_log=values(len(layer.A_log), dtype=torch.float32) - 4,
        dt_bias=values(len(layer.A_log), dtype=dtype),
    )
    return tiny


def outputs(layer: Any, run: Callable[..., None]) -> Tensor:
    weight, heads, results = layer.conv1d.weight, len(layer.A_log), []
    for fields in _steps(layer):
        for name, value in fields.items():
            if isinstance(value, list):
                kind = torch.bool if isinstance(value[0], bool) else torch.int32
                fields[name] = torch.tensor(value, dtype=kind, device=weight.device)
        tokens = fields["num_actual_tokens"]
        mixed = random(tokens, len(weight), dtype=weight.dtype, device=weight.device)
        b, a = random(2, tokens, heads, dtype=weight.dtype, device=weight.device)
        results.append(mixed.new_zeros(tokens, heads, layer.head_v_dim))
        context = SimpleNamespace(
            no_compile_layers={layer.prefix: layer},
            attn_metadata={layer.prefix: GDNAttentionMetadata(**fields)},
        )
        with override_forward_context(context):
            run(layer, mixed, b, a, results[-1])
    return torch.cat(results)


def _steps(layer: Any) -> Iterator[dict[str, Any]]:
    """Each reads the states that those before it wrote."""
    first, resumed = _prefills([70, 5], [1, 2], 0), 1
    if getattr(layer, "get_cache_checkpoint_alignment", lambda: None)():
        offsets, slots = torch.tensor([[64, 0], [resumed := 3, 0]], dtype=torch.int32)
        first["checkpoint"] = SimpleNamespace(
            offsets=[64, 0], checkpoint_offsets=offsets, state_indices=slots
        )
    yield first
    yield _prefills([1, 9], [2, resumed], 1)
    if layer.num_spec:
        yield from (_drafts(1 + layer.num_spec, accepted) for accepted in (1, 2))


def _prefills(lengths: list[int], slots: list[int], decodes: int) -> dict[str, Any]:
    """With decodes before them, they resume."""
    bounds = [sum(lengths[:n]) for n in range(len(lengths) + 1)]
    resumes = [bool(decodes)] * len(lengths)
    return {
        **{"num_decodes": decodes, "num_decode_tokens": decodes},
        **{"num_prefills": len(lengths) - decodes, "num_prefill_tokens": bounds[-1] - decodes},
        **{"num_spec_decodes": 0, "num_spec_decode_tokens": 0, "num_actual_tokens": bounds[-1]},
        "has_initial_state": resumes,
        "non_spec_query_start_loc": bounds,
        "non_spec_state_indices_tensor": slots,
        "prefill_has_initial_state": resumes[decodes:],
        "prefill_query_start_loc": [bound - decodes for bound in bounds[decodes:]],
        "prefill_state_indices": slots[decodes:],
    }


def _drafts(tokens: int, accepted: int = 1) -> dict[str, Any]:
    return {
        **{"num_decodes": 0, "num_decode_tokens": 0, "num_prefills": 0, "num_prefill_tokens": 0},
        **{"num_spec_decodes": 1, "num_spec_decode_tokens": tokens, "num_actual_tokens": tokens},
        "num_accepted_tokens": [accepted],
        "spec_query_start_loc": [0, tokens],
        "spec_sequence_masks": [True],
        "spec_state_indices_tensor": [[*range(2, 2 + tokens)]],
        "spec_token_indx": [*range(tokens)],
        "non_spec_token_indx": None,
    }


KNOWN_FIELDS = {*_prefills([], [], 0), *_drafts(1), "checkpoint"}
