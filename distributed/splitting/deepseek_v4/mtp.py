"""The MTP draft and the speculative loop, for a model that may be parallelized."""

import inspect
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from ....models.checkpoints.files import Files
from ....models.deepseek_v4 import speculative
from ....models.deepseek_v4.draft import Draft, DraftOutput, target_in
from ....models.linear.experts import is_packed
from ....models.linear.packed import Format
from ....models.patching.wrappers import inside_peft
from ....models.tiny import shrink
from ....models.versions import check_on_untested_release
from ...replica import Fields
from ..comparison import describe, describe_call
from ..entry import can_split, describe_model, is_decode, joint_forward
from ..expert_parallel import split_experts, whole_experts
from ..family import Parallelism, parallelism_of, replaced_forwards
from ..forward import begin_prefill
from ..obstacles import foreign_changes
from ..segments import Segments
from ..tensor_parallel import Sharder
from . import FAMILY, shard_layer

if TYPE_CHECKING:
    from typing_extensions import Self

_Arguments = ParamSpec("_Arguments")


class MtpDraft(Draft):
    """Predicts token t + 2 from the target's streams at token t and the id of token t + 1.

    `MtpDraft(model)` has fresh weights. The draft shares the model's embedding and output head,
    and follows its mesh, even if the model is parallelized later.
    """

    def __init__(self, model: Any, *, _weights: Files | None = None) -> None:
        super().__init__(model, _weights=_weights)
        check_on_untested_release("speculative loop", self._compare_on_tiny_model)
        self._is_sharded = False
        self._follow_mesh()

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        model: Any,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> "Self":
        """Load the `mtp.0.*` weights of a checkpoint in DeepSeek's layout, in the model's dtype.

        If the ranks loaded the model together, they must load its draft together, and fail so.
        """
        parallelism = parallelism_of(target_in(model))
        replica = parallelism.replica if parallelism and parallelism.loaded_together else None
        name = "the draft's from_pretrained"
        with replica.call(name, dict, interruptible=True) if replica else nullcontext():
            return cls(model, _weights=Files(name_or_folder, revision, token, cache_dir))

    @wraps(Draft.forward)
    def forward(self, *args: Any, **kwargs: Any) -> DraftOutput:
        if parallelism_of(self.target) is None:
            return super().forward(*args, **kwargs)
        given = _by_name(Draft.forward, (self, *args), kwargs) | {"self": None}
        # In a split prefill, each rank may have rows of its own.
        ids, streams = (getattr(given.get(name), "shape", ()) for name in ("input_ids", "streams"))
        if ids[1:2] != streams[1:2] or ids[1:2] == (1,):
            given["streams"] = None
        with joint_forward(self.target, given, self, is_draft=True):
            return super().forward(*args, **kwargs)

    def agree(self, step: str, tokens: Tensor, consensus: bool) -> Tensor:
        if parallelism := parallelism_of(self.target):
            if consensus:
                return parallelism.replica.agree(tokens)
            parallelism.replica.require_same(step, {"the tokens (checksum)": describe(tokens)})
        return tokens

    def _last_streams(
        self, ids: Tensor, streams: Tensor, padding: Tensor | None, cache: Cache, kept_rows: int
    ) -> Tensor:
        parallelism = self._follow_mesh()
        if parallelism is None or is_decode(ids, cache):
            return super()._last_streams(ids, streams, padding, cache, kept_rows)
        if parallelism.has_tp:
            # Only plans the cuts, which refuses what has been put on the shards since.
            shard_layer(self.layers[0], Sharder(parallelism.replica, self))
        is_whole = streams.shape[1] == ids.shape[1]
        if not can_split(self.target, foreign_changes(self, self, *FAMILY.bypassed(self))):
            # With one token, the first rank has it and the others have a dummy row.
            if not is_whole or ids.shape[1] == 1:
                segments = Segments(ids.shape[1], parallelism.replica.cp, parallelism.split)
                streams = segments.gather(streams)
            return super()._last_streams(ids, streams, padding, cache, kept_rows)

        positions = self._positions(ids, padding, cache)
        prefill = begin_prefill(parallelism, self, ids, padding, positions, cache)
        segments = prefill.segments
        streams = segments.shard(streams) if is_whole else streams
        with replaced_forwards({**FAMILY.mixers(self, prefill), **split_experts(self.layers)}):
            local = self._layer(
                segments.shard(ids), streams, segments.shard(positions), None, cache
            )
        return segments.gather_last(local, kept_rows)

    def _own_experts(self, stacked: Any, format_of: Callable[[str], Format | None]) -> nn.Module:
        parallelism = parallelism_of(self.target)
        if parallelism and (parallelism.has_ep or is_packed(stacked, format_of)):
            return whole_experts(stacked, parallelism.replica, parallelism.has_ep, format_of)
        return super()._own_experts(stacked, format_of)

    def _follow_mesh(self) -> Parallelism | None:
        parallelism = parallelism_of(self.target)
        if parallelism and parallelism.has_tp and not self._is_sharded:
            sharder = Sharder(parallelism.replica, self)
            shard_layer(self.layers[0], sharder)
            sharder.apply()
            self._is_sharded = True
        return parallelism

    def _compare_on_tiny_model(self) -> None:
        """Drafts are mostly wrong there, so this leans on the rollback of every kind of layer."""
        model = shrink("DeepseekV4ForCausalLM", self.target.config, FAMILY.tiny_settings)
        ids, mask = torch.randint(model.config.vocab_size, (2, 11)), torch.ones(2, 11).long()
        mask[0, :3] = 0
        options: dict[str, Any] = {"attention_mask": mask, "max_new_tokens": 8}
        output = speculative.generate_speculative(
            model, Draft(model), ids, num_draft_tokens=2, return_dict_in_generate=True, **options
        )
        ids, mask = output.sequences, F.pad(mask, (0, 8), value=1)
        torch.testing.assert_close(ids, model.generate(ids[:, :11], **options))
        # Tokens alone would hide a small error in the cache.
        logits = model(ids[:, -1:], mask, cache=output.cache).logits
        torch.testing.assert_close(logits, model(ids, mask).logits[:, -1:], rtol=0, atol=1e-4)


def _on_every_rank(generate: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    @wraps(generate)
    def joint(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        given = _by_name(generate, args, kwargs)
        model = inside_peft(given.pop("model", None))
        if (parallelism := parallelism_of(model)) is None:
            return generate(*args, **kwargs)

        def describe_request() -> Fields:
            config, named = vars(model.generation_config), _by_name(generate, (), {})
            request = {name: value for name, value in config.items() if name[0] != "_"}
            request.pop("transformers_version", None)
            request |= {
                n: value for n, value in given.items() if value is not None or n not in named
            }
            fields = describe_call(request, given.get("input_ids"), None, "the prompt's length")
            return {**fields, **describe_model(model)}

        with parallelism.replica.call("generate_speculative", describe_request):
            return generate(*args, **kwargs)

    return joint


generate_speculative = _on_every_rank(speculative.generate_speculative)


def _by_name(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments and defaults. One that does not fit is for the call itself to refuse."""
    parameters = inspect.signature(function).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    return defaults | dict(zip(parameters, args, strict=False)) | kwargs
