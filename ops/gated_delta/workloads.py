"""The delta rule's workloads. Heads are Qwen3.5's, at the named tensor parallelism."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..runtime.gating.case import BF16, bounds
from ..runtime.gating.uses import ASCEND, CUDA, GPU, HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import HEAD_DIM, RAGGED, Limit, Workload, cpu_floors, matmul_limit
from . import backward, chunk_gated_delta_rule, gated_delta_rule_update
from .plain_backward import chunk_gradients
from .plain_chunked import chunked_delta_rule


class DeltaRule(Workload):
    operator = "chunk_gated_delta_rule"
    floors = cpu_floors(portable=0.05, avx2=0.15, avx512=0.25, avx512bf16=0.15)

    def __init__(
        self,
        lengths: list[int],
        key_heads: int,
        heads: int,
        device: torch.device,
        *,
        head_dim: int = HEAD_DIM,
        in_slots: bool = False,
    ) -> None:
        tokens = sum(lengths)
        q, k = normalize(torch.randn(2, 1, tokens, key_heads, head_dim, device=device), dim=-1)
        v = torch.randn(1, tokens, heads, head_dim, dtype=BF16, device=device)
        g, beta = torch.rand(2, 1, tokens, heads, device=device)
        self.tokens = (q.to(BF16), k.to(BF16), v, -0.1 * g, beta.to(BF16))
        self.lengths, self.cu_seqlens = lengths, bounds(lengths).to(device)
        self.states = torch.zeros(len(lengths), heads, head_dim, head_dim, device=device)
        self.slots = torch.arange(len(lengths)).int().to(device) if in_slots else None

    def run(self) -> Tensor:
        return chunk_gated_delta_rule(
            *self.tokens,
            cu_seqlens=self.cu_seqlens,
            states=self.states,
            state_indices=self.slots,
            state_v_first=False,
            has_initial_state=True,
        )[0]

    def plain(self) -> Tensor:
        sequences = zip(*(t[0].split_with_sizes(self.lengths) for t in self.tokens), strict=True)
        return torch.cat([chunked_delta_rule(*sequence) for sequence in sequences])[None]

    def limit(self) -> Limit:
        # Reading the state by k and by q, and updating it: no algorithm multiplies less.
        v = self.tokens[2]
        return matmul_limit(3 * v.numel() * v.shape[-1], v.device, bf16_dots=True)


class DeltaUpdate(DeltaRule):
    operator = "gated_delta_rule_update"
    floors = cpu_floors(portable=0.04, avx2=0.08, avx512=0.08, avx512bf16=0.08)

    def run(self) -> Tensor:
        return gated_delta_rule_update(
            *self.tokens,
            self.states,
            state_v_first=False,
            state_indices=self.slots,
            cu_seqlens=self.cu_seqlens,
        )

    def plain(self) -> Tensor:
        q, k, v, g, beta = (t[0].float() for t in self.tokens)
        q, k = (t.repeat_interleave(v.shape[1] // t.shape[1], 1)[:, :, None] for t in (q, k))
        self.states *= g.exp()[..., None, None]
        self.states.addcmul_(k.mT, beta[..., None, None] * (v[:, :, None] - k @ self.states))
        out: Tensor = q.shape[-1] ** -0.5 * q @ self.states
        return out[None, :, :, 0].to(BF16)

    def limit(self) -> Limit:
        # In place, as the operator is: a copy would touch twice the memory.
        return Limit("in-place pass", self.states.clone().neg_)


class DeltaBackward(Workload):
    operator = "chunk_gated_delta_rule_backward"
    functions = backward.chunk_gated_delta_rule_backward, chunk_gradients
    floors = cpu_floors(portable=0.04, avx2=0.14, avx512=0.14, avx512bf16=0.14)

    def __init__(
        self, lengths: list[int], key_heads: int, heads: int, device: torch.device
    ) -> None:
        forward = DeltaRule(lengths, key_heads, heads, device)
        tokens = dict(zip(("q", "k", "v", "g", "beta"), forward.tokens, strict=True))
        flags = ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
        super().__init__(
            grad_out=torch.randn_like(tokens["v"]),
            grad_final_state=torch.empty(0, device=device),
            scale=HEAD_DIM**-0.5,
            cu_seqlens=forward.cu_seqlens,
            **tokens,
            **dict.fromkeys(("initial_state", "state_dtype", "A_log", "dt_bias")),
            **dict.fromkeys((*flags, "state_v_first"), False),
        )

    def limit(self) -> Limit:
        # Two products for each of the forward pass's three, and two to get the states again.
        v = self.call["v"]
        return matmul_limit(8 * v.numel() * v.shape[-1], v.device)


SHAPES = {
    "delta/27B-tp2": shape(HEADLINE, DeltaRule, [2048], 8, 24),
    "delta/0.8B": shape(TIMED, DeltaRule, [2048], 16, 16),
    "delta/9B-1000": shape(TIMED, DeltaRule, [1000], 16, 32),
    "delta/27B-tp16-8191": shape(TIMED, DeltaRule, [8191], 1, 3),
    "delta/27B-tp2-ragged": shape(TIMED, DeltaRule, RAGGED, 8, 24),
    "delta/27B-tp2-8192": shape(GPU, DeltaRule, [8192], 8, 24),
    "delta/27B-tp8-32768": shape(GPU, DeltaRule, [32768], 2, 6),
    "delta/27B-batch16": shape(GPU, DeltaRule, [1024] * 16, 16, 48),
    "delta/27B-tp2-512": shape(CUDA, DeltaRule, [512], 8, 24),
    "delta/27B-tp16": shape(CUDA, DeltaRule, [2048], 1, 3),
    "delta/27B-tp2-1024": shape(ASCEND, DeltaRule, [1024], 8, 24),
    "delta/9B-ragged": shape(ASCEND, DeltaRule, [500, 64, 260, 130], 16, 32),
    "delta/tiny": shape(TINY, DeltaRule, [1], 1, 1, head_dim=16, in_slots=True),
    "update/27B-tp2-batch16": shape(HEADLINE, DeltaUpdate, [1] * 16, 8, 24),
    "update/27B-tp2-batch256": shape(GPU, DeltaUpdate, [1] * 256, 8, 24),
    "update/27B-tp2-batch4": shape(CUDA, DeltaUpdate, [1] * 4, 8, 24),
    "update/27B-tp2-batch32": shape(ASCEND, DeltaUpdate, [1] * 32, 8, 24),
    "update/tiny": shape(TINY, DeltaUpdate, [1], 1, 1, head_dim=16, in_slots=True),
    "delta_backward/0.8B": shape(HEADLINE, DeltaBackward, [2048], 16, 16),
    "delta_backward/27B-tp2-ragged": shape(TIMED, DeltaBackward, RAGGED, 8, 24),
}
