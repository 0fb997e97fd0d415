"""DeepSeek-V4's multi-token prediction (MTP) layer, which transformers leaves out."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DeepseekV4ForCausalLM, DynamicCache
from transformers.masking_utils import create_sliding_window_causal_mask
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4DecoderLayer,
    DeepseekV4HyperHead,
    DeepseekV4RMSNorm,
)

from ..checkpoints.files import Files
from ..checkpoints.filling import fill
from ..linear.experts import WholeExperts, is_packed, stacked_experts
from ..linear.packed import Format
from ..patching.call import Call
from ..patching.stand_in import stand_in_of
from ..patching.wrappers import inside_peft, is_in_layers, refuse_sharded
from ..plain_values import check_count, check_token_ids
from ..versions import check_transformers_version
from . import OLDEST_TRANSFORMERS
from .checkpoint import mtp_weights
from .layers import FusedLayer, SparseAttention
from .masks import obstacle_to_sparse, sparse_masks


class DraftOutput(NamedTuple):
    logits: Tensor  # [B, kept, vocabulary]
    streams: Tensor  # [B, kept, hc_mult, hidden], to draft one token further
    cache: Cache


class Draft(nn.Module):
    """Predicts token t + 2 from the target's streams at token t and the id of token t + 1.

    It shares the model's embedding and output head.
    """

    target: Any

    def __init__(self, model: Any, *, _weights: Files | None = None) -> None:
        super().__init__()
        model = target_in(model)
        # Not a submodule: the target's weights are not the draft's to save, move or count.
        vars(self)["target"] = model
        self.config = config = _one_layer_config(model.config)
        width, eps = config.hidden_size, config.rms_norm_eps
        with torch.device("meta"):
            self.enorm = DeepseekV4RMSNorm(width, eps)
            self.hnorm = DeepseekV4RMSNorm(width, eps)
            self.e_proj = nn.Linear(width, width, bias=False)
            self.h_proj = nn.Linear(width, width, bias=False)
            self.layers = nn.ModuleList([DeepseekV4DecoderLayer(config, 0)])
            self.hc_head = DeepseekV4HyperHead(config)
            self.norm = DeepseekV4RMSNorm(width, eps)
        self._match_dtypes(model)
        if _weights is not None:
            self._load(_weights)
        else:
            self.to_empty(device=model.device)
            with torch.no_grad():
                self.apply(model._init_weights)
        self.eval().requires_grad_(False)
        # It runs the stock code unless the target is patched at the time.
        FusedLayer.install(self.layers[0])
        SparseAttention.install(self.layers[0].get_submodule("self_attn"))

    @property
    def rotary_emb(self) -> Any:
        return self.target.model.rotary_emb

    @torch.no_grad()
    def forward(
        self,
        input_ids: Tensor,
        streams: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: int = 0,
    ) -> DraftOutput:
        """Run the draft layer. A prefill is split over the CP ranks, just as the target's is.

        Args:
            input_ids: [B, S] the tokens that follow those behind `streams`.
            streams: [B, S, hc_mult, hidden] the input of the target's `hc_head`. In a split
                prefill that holds only this rank's rows, and may be passed on as it is.
            attention_mask: [B, cached + S], with 0 for padding.
            logits_to_keep: how many last rows to return; 0 is all.
        """
        check_count("logits_to_keep", logits_to_keep, minimum=0)
        cache = DynamicCache(config=self.config) if cache is None else cache
        self._check_inputs(input_ids, streams, attention_mask, cache)
        kept_rows = min(logits_to_keep, input_ids.shape[1])
        streams = self._last_streams(input_ids, streams, attention_mask, cache, kept_rows)
        logits = self.target.lm_head(self.norm(self.hc_head(streams)))
        return DraftOutput(logits, streams, cache)

    def agree(self, step: str, tokens: Tensor, consensus: bool) -> Tensor:
        """The tokens to go on with. One process has nobody to agree with."""
        return tokens

    def _check_inputs(self, ids: Tensor, streams: Tensor, padding: object, cache: Cache) -> None:
        check_token_ids(ids, self.target)
        if not isinstance(streams, Tensor) or streams.ndim != 4:
            raise ValueError("streams is not a [batch, tokens, hc_mult, hidden] tensor")
        if not isinstance(cache, Cache) or len(cache.layers) > 1:
            raise ValueError("cache is not the draft's own, expected a Cache of one layer")
        shape = (len(ids), int(cache.get_seq_length()) + ids.shape[1])
        if padding is None:
            return
        if not isinstance(padding, Tensor) or padding.ndim != 2:
            raise ValueError("attention_mask is not a [batch, cached + new tokens] tensor")
        if len(padding) != shape[0] or padding.shape[1] < shape[1]:
            raise ValueError(f"attention_mask has shape {tuple(padding.shape)}, expected {shape}")

    def _last_streams(
        self, ids: Tensor, streams: Tensor, padding: Tensor | None, cache: Cache, kept_rows: int
    ) -> Tensor:
        positions = self._positions(ids, padding, cache)
        call = Call(self, {"input_ids": ids, "attention_mask": padding, "cache": cache})
        if stand_in_of(self.target.model) and not obstacle_to_sparse(call):
            masks = sparse_masks(call)
        else:
            mask = create_sliding_window_causal_mask(self.config, streams[:, :, 0], padding, cache)
            masks = {"sliding_attention": mask}
        return self._layer(ids, streams, positions, masks, cache)[:, -kept_rows:]

    def _positions(self, ids: Tensor, padding: Tensor | None, cache: Cache) -> Tensor:
        past = cache.get_seq_length()
        end = past + ids.shape[1]
        if padding is None:
            return torch.arange(past, end, device=ids.device)[None]
        return (padding.long().cumsum(1)[:, past:end] - 1).clamp_min(0)

    def _layer(
        self, ids: Tensor, streams: Tensor, positions: Tensor, masks: object, cache: Cache
    ) -> Tensor:
        expected = (*ids.shape, self.config.hc_mult, self.config.hidden_size)
        if streams.shape != expected:
            raise ValueError(f"streams has shape {tuple(streams.shape)}, expected {expected}")
        embedded = self.e_proj(self.enorm(self.target.model.embed_tokens(ids)))
        output: Tensor = self.layers[0](
            embedded[:, :, None] + self.h_proj(self.hnorm(streams)),
            input_ids=ids,
            attention_mask=masks,
            position_ids=positions,
            position_embeddings={"main": self.rotary_emb(embedded, positions, "main")},
            cache=cache,
        )
        return output

    def _match_dtypes(self, model: Any) -> None:
        """Take the model's dtype, except for the weights that transformers keeps in fp32."""
        kept = set(model._keep_in_fp32_modules_strict) | {"enorm", "hnorm"}
        for name, parameter in self.named_parameters():
            dtype = model.dtype if kept.isdisjoint(name.split(".")) else torch.float32
            parameter.data = parameter.data.to(dtype)

    def _load(self, files: Files) -> None:
        weights = mtp_weights(self, files)
        [(path, stacked)] = stacked_experts(self).items()
        experts = self._own_experts(stacked, lambda name: weights[f"{path}.{name}"].packed_format)
        self.set_submodule(path, experts)
        fill(self, weights, {}, self.target.device)

    def _own_experts(self, stacked: Any, format_of: Callable[[str], Format | None]) -> nn.Module:
        """The empty module that a checkpoint's experts are read into."""
        if is_packed(stacked, format_of):
            return WholeExperts(stacked, range(stacked.num_experts), format_of)
        experts: nn.Module = stacked
        return experts


@contextmanager
def recorded_streams(model: Any) -> Iterator[list[Tensor]]:
    """Collect the streams that each of this thread's forwards passes to `hc_head`."""
    recorded: list[Tensor] = []
    thread = threading.get_ident()

    def record(module: nn.Module, args: tuple[Tensor]) -> None:
        if threading.get_ident() == thread:
            recorded.append(args[0])

    hook = model.model.hc_head.register_forward_pre_hook(record)
    try:
        yield recorded
    finally:
        hook.remove()


def target_in(model: Any) -> Any:
    """The model, out of any PeftModel, provided that a draft can be run with it."""
    check_transformers_version(OLDEST_TRANSFORMERS)
    target = inside_peft(model)
    if not isinstance(target, DeepseekV4ForCausalLM):
        raise TypeError(f"model is {type(target).__name__}, expected DeepseekV4ForCausalLM")
    for name, config in getattr(model, "peft_config", {}).items():
        # These act in the PeftModel's own forward, which the speculative loop does not call.
        if target is not model and not is_in_layers(config):
            raise ValueError(f"MTP cannot run the adapter {name!r}, expected one like plain LoRA")
    refuse_sharded(target)
    if any(weight.is_meta for weight in target.parameters()):
        raise ValueError("MTP cannot run a model with offloaded weights: load all of them")
    return target


def _one_layer_config(target: Any) -> Any:
    """In DeepSeek's checkpoints the MTP layer has no compressor, and routes by score."""
    config = copy.deepcopy(target)
    config.num_hidden_layers = 1
    config.layer_types = ["sliding_attention"]
    config.mlp_layer_types = ["moe"]
    return config
