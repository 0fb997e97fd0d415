"""Times on a GPU, beside a copy, torch.compile and flash-linear-attention."""

import importlib
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad, silu

from prefillkit.bench.shapes import Use, build
from prefillkit.bench.timing import Call
from prefillkit.bench.workloads import (
    HEAD_DIM,
    Convolution,
    DeltaRule,
    DeltaUpdate,
    Quantisation,
    Workload,
)

from ..targets import workloads_for

_ROUNDS = 25
#: More than any L2 holds.
_FLUSH_BYTES = 512 << 20
#: The GPU idles for this many cycles first, so that Python has queued the whole call by its start.
_HEAD_START_CYCLES = 10_000_000
#: A relative error that is several times bf16's.
_AGREEMENT = 0.05


def device_microseconds(calls: Mapping[str, Call]) -> dict[str, float]:
    """Each call's median time on the device from a cold L2, measured in turns."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            flush.zero_()
            torch.cuda._sleep(_HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
            start.record()
            call()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1e3)
    return {name: statistics.median(times) for name, times in samples.items()}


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
    if not (theirs - ours).norm() < _AGREEMENT * ours.norm():
        raise ValueError(
            "flash-linear-attention's output differs from ours; try its newest release"
        )
    return call


def peers(work: Workload, compiled: Callable[..., Any]) -> Iterator[tuple[str, Call]]:
    """The compiled peers do a little less: one sequence without a cache, and one expert."""
    if isinstance(work, Convolution):
        key_dim = work.options["q_dim"]
        yield "torch.compile", partial(compiled(_convolve), work.x, work.weight, key_dim)
    elif isinstance(work, Quantisation):
        yield "torch.compile", partial(compiled(_quantise), work.x)
    elif isinstance(work, DeltaRule) and find_spec("fla"):
        yield "flash-linear-attention", _flash_linear_attention(work)


def time_workload(name: str, work: Workload) -> dict[str, Any]:
    limit = work.limit()
    calls: dict[str, Call] = {"prefillkit": work.run, limit.name: limit.call}
    torch.compiler.reset()
    try:
        for peer, call in peers(work, partial(torch.compile, dynamic=False)):
            call()
            calls[peer] = call
    except Exception as error:  # A peer that is broken here must not cost the other figures.
        print(f"{name}: the peer does not run: {error!r}")
    times = device_microseconds(calls)
    times[limit.name] *= limit.factor
    figures = ", ".join(f"{who} {time:.1f} us" for who, time in times.items())
    share = times[limit.name] / times["prefillkit"]
    print(f"{name:<26}{share:5.0%} of the limit; {figures}", flush=True)
    return {"workload": name, "limit": limit.name, "microseconds": times}


def time_all(device: torch.device) -> list[dict[str, Any]]:
    if not find_spec("fla"):
        print("flash-linear-attention is not installed, so it is left out")
    names = sorted(workloads_for("cuda", Use.TIMED | Use.GPU))
    return [time_workload(name, build(name, device)) for name in names]
