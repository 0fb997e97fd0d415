"""The MTP draft of a model that may be parallelized."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import Cache

from ....models.deepseek_v4.draft import Draft
from ...collectives import fingerprint
from ..family import Parallelism, parallelism_of, replaced_forwards
from ..forward import begin_prefill, describe_inputs, is_decode
from ..tensor_parallel import Sharder
from . import shard_layer


class MtpDraft(Draft):
    """Predicts token t + 2 from the target's streams at token t and the id of token t + 1.

    `MtpDraft(model)` has fresh weights. The draft shares the model's embedding and output head,
    and follows its mesh, even if the model is parallelized later.
    """

    def __init__(self, model: Any, *, _weights: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(model, _weights=_weights)
        self._is_sharded = False
        self._follow_mesh()

    def agree(self, step: str, tokens: Tensor, consensus: bool) -> Tensor:
        parallelism = parallelism_of(self.target)
        if parallelism and consensus:
            return parallelism.replica.agree(tokens)
        self.require_same(step, {"the tokens (checksum)": tokens})
        return tokens

    def require_same(self, step: str, fields: Mapping[str, Tensor | int | str | None]) -> None:
        if parallelism := parallelism_of(self.target):
            numbers = {k: v if isinstance(v, int) else fingerprint(v) for k, v in fields.items()}
            parallelism.replica.require_same(step, numbers)

    def _last_streams(
        self, ids: Tensor, streams: Tensor, padding: Tensor | None, cache: Cache, kept_rows: int
    ) -> Tensor:
        parallelism = self._follow_mesh()
        if parallelism is None or is_decode(ids.shape[1], cache):
            return super()._last_streams(ids, streams, padding, cache, kept_rows)
        fields = {**describe_inputs(parallelism, ids, padding, cache), "logits_to_keep": kept_rows}
        parallelism.replica.require_same("the start of the draft's prefill", fields)
        positions = self._positions(ids, padding, cache)
        prefill = begin_prefill(parallelism, self, ids, padding, positions, cache)
        segments = prefill.segments
        if streams.shape[1] == segments.length:
            streams = segments.shard(streams)
        with replaced_forwards(parallelism.family.mixers(self, prefill)):
            local = self._layer(
                segments.shard(ids), streams, segments.shard(positions), None, cache
            )
        return segments.gather_last(local, kept_rows)

    def _follow_mesh(self) -> Parallelism | None:
        parallelism = parallelism_of(self.target)
        if parallelism and parallelism.replica.tp.size() > 1 and not self._is_sharded:
            shard_layer(self.layers[0], Sharder(parallelism.replica.tp))
            self._is_sharded = True
        return parallelism
