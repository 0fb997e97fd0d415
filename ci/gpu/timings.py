"""Tasks that time the operators on a GPU, beside its limits, published figures and peers."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from prefillkit.bench.shapes import SHAPES, Use, build, names_for
from prefillkit.bench.timing import Call
from prefillkit.ops.conv1d_qkv.workloads import Convolution
from prefillkit.ops.gated_delta.plain_chunked import chunked_delta_rule
from prefillkit.ops.gated_delta.workloads import DeltaRule
from prefillkit.ops.gated_norm.workloads import Norm
from prefillkit.ops.runtime.gating.workload import HEAD_DIM, Workload
from prefillkit.ops.transpose_quant.workloads import Quantisation

from ..gates.targets import workloads_for
from . import clock, peers
from .tasks import LONG_SECONDS, Row, Task, skipped

#: The delta rule's best published microseconds on Hopper, by key heads, value heads and tokens.
PUBLISHED = {
    (8, 24, 2048): ("FlashQLA", 103),
    (8, 24, 8192): ("FlashQLA", 263),
    (8, 24, 32768): ("FlashQLA", 667),
    (16, 48, 2048): ("FlashInfer", 104),
    (16, 48, 8192): ("FlashInfer", 368),
    (16, 48, 32768): ("FlashQLA", 1260),
}
_PUBLISHED_QUANTISERS = "Paddle 81.8% on an A100, torchao 79 to 83% on an H100"
#: The delta rule's tolerance for bf16, and the rounding of the plain result.
_MOST_ERROR = 6e-3 + 2**-9

Builder = Callable[[], Workload]


def _figures(times: Mapping[str, float]) -> str:
    return ", ".join(f"{who} {time:.1f} us" for who, time in times.items())


def timed(name: str, work: Workload, others: Mapping[str, Call]) -> Row:
    limit = work.limit()
    times = clock.device_microseconds({"prefillkit": work.run, limit.name: limit.call, **others})
    times[limit.name] *= limit.factor
    detail = f"{times[limit.name] / times['prefillkit']:4.0%} of the limit; {_figures(times)}"
    if isinstance(work, Quantisation):
        moved = 2 * work.x.nbytes * limit.factor
        share = moved / times["prefillkit"] / clock.peak_bytes_per_microsecond()
        detail += f"; {share:.1%} of peak bandwidth, published: {_PUBLISHED_QUANTISERS}"
    facts = {"workload": name, "limit": limit.name, "microseconds": times}
    return {"status": "passed", "detail": detail, **facts}


def _alone(name: str, builder: Builder) -> Row:
    return timed(name, builder(), {})


def _beside_published(name: str, builder: Callable[[], DeltaRule], who: str, theirs: int) -> Row:
    work = builder()
    # The number of segments follows the shape, so no small case runs what is timed here.
    q, k, v, g, beta = (t[0] for t in work.tokens)
    plain = chunked_delta_rule(*(t[:, -1:] for t in (q, k, v, g, beta))).float()
    error = float((work.run()[0, :, -1:].float() - plain).norm() / plain.norm())
    if not error < _MOST_ERROR:
        return {"status": "failed", "detail": f"the last head is off by {error:.2g} of its norm"}
    row = timed(name, work, {})
    ratio = row["microseconds"]["prefillkit"] / theirs
    row["detail"] += f"; {ratio:.2f} times the {theirs} us published for {who} on Hopper"
    return row | {"published": {who: theirs}}


def _by_kernel(builder: Builder) -> Row:
    if not (times := clock.kernel_microseconds(builder().run)):
        return skipped("torch's profiler sees no kernel on this machine")
    return {"status": "passed", "detail": _figures(times), "microseconds": times}


def first_timings(device: torch.device) -> Iterator[Task]:
    """A layer's three operators at the published shapes, and a few shapes of the others."""
    breakdowns = []
    for (key_heads, heads, tokens), published in PUBLISHED.items():
        shape, sizes = f"{key_heads}-{heads}x{tokens}", ([tokens], key_heads, heads, device)
        rule, name = partial(DeltaRule, *sizes), f"delta/{shape}"
        yield Task(name, DeltaRule.operator, partial(_beside_published, name, rule, *published))
        for name, operator, builder in (
            (f"conv/{shape}", Convolution.operator, partial(Convolution, *sizes)),
            (f"norm/{shape}", Norm.operator, partial(Norm, tokens * heads, HEAD_DIM, device)),
        ):
            yield Task(name, operator, partial(_alone, name, builder))
        breakdowns.append(Task(f"kernels/{shape}", DeltaRule.operator, partial(_by_kernel, rule)))
    for name in names_for(Use.GPU):
        if (kind := SHAPES[name].kind) is not DeltaRule:
            yield Task(name, kind.operator, partial(_alone, name, partial(build, name, device)))
    # Last, because the profiler may slow later launches.
    yield from breakdowns


def beside_peer(name: str, builder: Builder) -> Row:
    work = builder()
    torch.compiler.reset()
    try:
        others = peers.peer_of(work, partial(torch.compile, dynamic=False))
        for call in others.values():
            call()
    except Exception as error:  # A peer that is broken here must not cost the other figures.
        row = timed(name, work, {})
        return row | {"detail": f"{row['detail']}; the peer does not run: {error!r}"}
    return timed(name, work, others)


def peer_timings(device: torch.device) -> Iterator[Task]:
    for peer in peers.missing_peers():
        yield Task("peers", "peers", partial(skipped, f"{peer} is not installed"))
    # The shapes that fill a GPU come first, in case compiling the peers uses up the time.
    for name in dict.fromkeys([*names_for(Use.GPU), *workloads_for("cuda", Use.TIMED)]):
        run = partial(beside_peer, name, partial(build, name, device))
        yield Task(name, SHAPES[name].kind.operator, run, LONG_SECONDS)
