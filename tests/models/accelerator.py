"""CPU tensors that act as an accelerator's, with its kernels and libraries."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from prefillkit import compat, ops
from prefillkit.models import libraries
from prefillkit.ops.runtime.library import selection
from prefillkit.ops.runtime.library.cpu import CpuBackend

FORWARD = {"conv1d_qkv", "gated_delta_chunk", "gated_delta_update", "gated_norm"}
IN_TRITON = {"index_topk", "hyper_collapse", "hyper_expand", "linear", "routed_experts"}
GPU, NPU = FORWARD | IN_TRITON | {"sparse_attention"}, FORWARD


class Accelerator(CpuBackend):
    """Some of the CPU's kernels."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels, self.ran = kernels, set()

    def has(self, entry):
        return entry.removeprefix("pk_").removeprefix("private_") in self.kernels

    def run(self, entry, args, device):
        self.ran.add(entry.removeprefix("pk_").removeprefix("private_"))
        super().run(entry, args, device)


def on(kernels):
    return selection.route_cpu_tensors(Accelerator(kernels), as_device=True)


class Unwritten(torch.autograd.Function):
    """What flash-linear-attention leaves after the last sequence, each way."""

    @staticmethod
    def forward(ctx, rows, end):
        ctx.later = torch.arange(int(end), rows.shape[1])
        return rows.index_fill(1, ctx.later, torch.nan)

    @staticmethod
    def backward(ctx, grad):
        return grad.index_fill(1, ctx.later, torch.nan), None


@contextmanager
def installed_libraries():
    """Both libraries, as the CPU's kernels behind their signatures. It yields their calls."""
    seen = []

    def rule(q, k, v, g, beta, scale, initial_state, output_final_state, **options):
        del options["cu_seqlens_cpu"]
        assert options.keys() == {"use_qk_l2norm_in_kernel", "cu_seqlens"}
        seen.append("fla")
        with selection.route_cpu_tensors(None):
            end = q.shape[1] if options["cu_seqlens"] is None else options["cu_seqlens"][-1]
            tokens = (Unwritten.apply(each, end) for each in (q, k, v, g, beta))
            given = *tokens, scale, initial_state, output_final_state
            heads, state = ops.chunk_gated_delta_rule(*given, **options)
        return Unwritten.apply(heads, end), state

    def convolve(x, weight, bias=None, seq_idx=None, *others, **options):
        assert seq_idx is None or (seq_idx.dtype == torch.int32 and x.stride(1) == 1)
        seen.append("causal-conv1d")
        with selection.route_cpu_tensors(None):
            return compat.causal_conv1d_fn(x, weight, bias, seq_idx, *others, **options)

    with mock.patch.multiple(
        libraries,
        delta_rule_on=lambda _: selection.routing[0] and rule,
        convolution_on=lambda _: selection.routing[0] and convolve,
        _takes_empty_sequences=lambda: True,
        _imported=lambda _: SimpleNamespace(__version__="0.4.2"),
    ):
        yield seen
