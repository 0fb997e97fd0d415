"""Other implementations of the operators on a GPU: torch.compile and flash-linear-attention."""

import importlib
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad, silu

from prefillkit.bench.timing import Call
from prefillkit.ops.conv1d_qkv.workloads import Convolution
from prefillkit.ops.gated_delta.workloads import DeltaRule, DeltaUpdate
from prefillkit.ops.gated_norm.reference import gated_norm
from prefillkit.ops.gated_norm.workloads import Norm
from prefillkit.ops.runtime.gating.workload import HEAD_DIM, Workload
from prefillkit.ops.transpose_quant.workloads import Quantisation

#: A relative error that is several times bf16's.
AGREEMENT = 0.05


def _convolve(x: Tensor, weight: Tensor, key_dim: int) -> list[Tensor]:
    padded = pad(x, (0, 0, 3, 0)).float()
    c = silu(torch.stack([padded[j : j + len(x)] * weight[:, j] for j in range(4)]).sum(0))
    q, k, v = c.reshape(len(x), -1, HEAD_DIM).tensor_split(
        [key_dim // HEAD_DIM, 2 * key_dim // HEAD_DIM], 1
    )
    return [t.to(x.dtype).contiguous() for t in (normalize(q, dim=2), normalize(k, dim=2), v)]


def _quantise(x: Tensor) -> list[Tensor]:
    blocks = x.view(-1, 128, x.shape[1]).float()
    scales = blocks.abs().amax(1, keepdim=True) / 448
    return [(blocks / scales).to(torch.float8_e4m3fn).flatten(0, 1).T.contiguous(), scales]


def _flash_linear_attention(work: DeltaRule) -> Call:
    rules = importlib.import_module("fla.ops.gated_delta_rule")
    decoding = isinstance(work, DeltaUpdate)
    q, k, v, g, beta = work.tokens
    call = partial(
        rules.fused_recurrent_gated_delta_rule if decoding else rules.chunk_gated_delta_rule,
        *(q, k, v),
        g=g,
        beta=beta,
        initial_state=work.states.clone(),
        output_final_state=True,
        cu_seqlens=work.cu_seqlens.long() if len(work.lengths) > 1 else None,
    )
    # Its 0.4 takes grouped heads without complaint, and then does only the key heads' share.
    theirs, ours = call()[0].float(), work.run().float()
    if not (theirs - ours).norm() < AGREEMENT * ours.norm():
        raise ValueError(
            "flash-linear-attention's output differs from ours; try its newest release"
        )
    return call


def missing_peers() -> list[str]:
    packages = {"flash-linear-attention": "fla", "Triton, which torch.compile needs,": "triton"}
    return [name for name, package in packages.items() if not find_spec(package)]


def peer_of(work: Workload, compiled: Callable[..., Any]) -> dict[str, Call]:
    """The compiled peers do a little less: one sequence without a cache, and one expert."""
    if isinstance(work, DeltaRule):
        return {"flash-linear-attention": _flash_linear_attention(work)} if find_spec("fla") else {}
    if not find_spec("triton"):
        return {}
    if isinstance(work, Convolution):
        key_dim = work.options["q_dim"]
        return {"torch.compile": partial(compiled(_convolve), work.x, work.weight, key_dim)}
    # `_quantise` takes only bf16, in whole blocks.
    if isinstance(work, Quantisation) and work.x.dtype == torch.bfloat16 and not len(work.x) % 128:
        return {"torch.compile": partial(compiled(_quantise), work.x)}
    if isinstance(work, Norm):
        return {"torch.compile": partial(compiled(gated_norm), *work.arguments)}
    return {}
