"""The operators, beside plain torch and the machine's limit, and beside their fastest peers."""

from collections.abc import Iterator

from prefillkit.bench.measure import measure, measure_overhead
from prefillkit.bench.shapes import Use, build, names_for
from prefillkit.bench.timing import warm_heap

from ..figures import Figure, Row
from ..peers.operators import measure_all
from .rows import CPU

_WITH_PEERS = [
    *("delta/27B-tp2", "update/27B-tp2-batch16", "conv/27B-tp2", "quant/4096x7168"),
    *("sparse/flash-32K", "topk/flash-32K"),
]
_OTHERS = ["attention/0.8B-2K", "delta_backward/0.8B"]
#: A call is short, so it takes this many turns for each round.
_TURNS = 7


def beside_torch(rounds: int) -> Iterator[Row]:
    warm_heap()
    for name in (*_WITH_PEERS, *_OTHERS):
        found = measure(name, build(name, CPU), CPU, rounds * _TURNS)
        yield {
            "Workload": f"`{name}`",
            "Time": Figure(found.milliseconds / 1e3, "s"),
            "Of its limit": Figure(found.share_of_limit, "share"),
            "Beside torch": Figure(found.speedup, "x"),
        }
    calls = (measure_overhead(n, build(n, CPU), rounds * _TURNS) for n in names_for(Use.TINY))
    slowest = max(call.microseconds for call in calls)
    yield {"Workload": "The slowest tiny call", "Time": Figure(slowest / 1e6, "s")}


def beside_peers(rounds: int) -> Iterator[Row]:
    gains: dict[str, list[tuple[float, str]]] = {name: [] for name in _WITH_PEERS}
    for (name, peer), outcome in measure_all(_WITH_PEERS, rounds * _TURNS):
        # The peer that is missing may be the fastest.
        if isinstance(outcome, Exception):
            raise RuntimeError(f"{peer} did not run {name}") from outcome
        gains[name].append((outcome.ratio("peer", to="ours"), peer.split()[0].rstrip(",")))
    for name, each in gains.items():
        gain, project = min(each)
        yield {"Workload": f"`{name}`", "Best peer": project, "Beside it": Figure(gain, "x")}
