"""The regression gate: a wheel's speed and results against an earlier wheel's."""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from operator import truediv
from pathlib import Path
from typing import Any

from prefillkit.bench.shapes import Use

from .command import gate_parser, run_gate
from .comparison import CALL_LIMIT, LIMIT, Comparison
from .model_workloads import MODELS
from .report import GateError, Verdict, sha256
from .targets import Target, workloads_for
from .workload_server import LACKING

_SITTINGS = 3
#: These take another path through their kernel than its headline does.
_OTHER_PATHS = ("norm/27B", "norm_backward/27B", "packed/flash-fp8-1", "packed/flash-fp4-48")
#: Slowdowns that are the price of something better, as {("0.4.0", "conv/27B-tp2"): 1.2}. Each
#: raises that workload's limit, against wheels of that version alone.
ACCEPTED: dict[tuple[str, str], float] = {}
#: The limit and the threads of each kind of comparison. Only one thread's time can be told apart
#: from a busy machine's, so two threads are there just to show that a kernel still uses both.
_KINDS = {"kernel": (LIMIT, 1), "model": (LIMIT, 1), "call": (CALL_LIMIT, 1), "threads": (1.5, 2)}


@dataclass(frozen=True)
class _Side:
    wheel: Path
    process: "subprocess.Popen[bytes]"

    def send(self, request: str) -> "_Side":
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"{request}\n".encode())
        return self

    def answer(self) -> str:
        assert self.process.stdout
        if not (answer := self.process.stdout.readline()):
            raise GateError(f"{self.wheel} stopped while running the workloads")
        return answer.decode().strip()


def _sit(comparison: Comparison, *sides: _Side) -> None:
    def seconds(expected: float) -> list[float]:
        # Strictly in turns: a side that ran twice in a row would find its data still in the cache.
        return [float(side.send(f"time {expected}").answer()) for side in sides]

    expected = min(seconds(1))
    comparison.sit(lambda: truediv(*seconds(expected)))


@contextmanager
def _side(wheel: Path, device_type: str) -> Iterator[_Side]:
    """A process in which the unpacked `wheel` comes before the installed one."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        except (OSError, zipfile.BadZipFile) as error:
            raise GateError(f"cannot read the wheel {wheel}: {error}") from error
        # As a script it would import from this folder, whose `cuda` hides NVIDIA's from torch.
        command = [sys.executable, "-m", f"{__package__}.workload_server", device_type]
        env, pipe = os.environ | {"PYTHONPATH": folder}, subprocess.PIPE
        with subprocess.Popen(
            command, bufsize=0, stdin=pipe, stdout=pipe, env=env, cwd=Path(__file__).parents[2]
        ) as process:
            yield _Side(wheel, process)


def compare(
    wheel: Path, previous: Path, trials: Sequence[tuple[str, str]], device_type: str
) -> tuple[list[dict[str, Any]], list[str]]:
    """A result for each kind and workload in `trials` that both have, and the names of the rest."""
    costs = {name: cost for (of, name), cost in ACCEPTED.items() if f"-{of}-" in previous.name}
    comparisons = {(k, name): Comparison(_KINDS[k][0] * costs.get(name, 1)) for k, name in trials}
    same = {}
    for _ in range(_SITTINGS):
        if not (undecided := [trial for trial, each in comparisons.items() if not each.cleared]):
            break
        with _side(wheel, device_type) as ours, _side(previous, device_type) as theirs:
            for kind, name in undecided:
                asked = [side.send(f"{_KINDS[kind][1]} {name}") for side in (ours, theirs)]
                digest, earlier = (side.answer() for side in asked)
                if digest == LACKING:
                    raise GateError(f"{wheel} lacks the operator of {name}")
                if earlier == LACKING:
                    del comparisons[kind, name]
                    continue
                same[name] = digest == earlier
                _sit(comparisons[kind, name], ours, theirs)
    results = [
        {"workload": f"{name}, 2 threads" if kind == "threads" else name, "kind": kind}
        | {**asdict(each.interval), "limit": each.limit, "passed": each.passed, "same": same[name]}
        for (kind, name), each in comparisons.items()
    ]
    return results, list(dict.fromkeys(name for _, name in trials if name not in same))


def _trials(backend: str) -> list[tuple[str, str]]:
    headline = workloads_for(backend, Use.HEADLINE)
    if backend != "cpu":
        return [("kernel", name) for name in headline]
    trials = [(kind, name) for name in headline for kind in ("kernel", "threads")]
    trials += [("kernel", name) for name in _OTHER_PATHS]
    trials += [("call", name) for name in workloads_for(backend, Use.TINY)]
    return trials + [("model", name) for name in MODELS]


def _print_results(results: Sequence[dict[str, Any]], lacking: Sequence[str]) -> None:
    for result in results:
        line = "  {workload:<38}{ratio:.3f} of its time ({low:.3f} to {high:.3f}, {rounds} rounds)"
        bits = "same bits" if result["same"] else "other bits"
        print(f"{line.format(**result)}, {bits}: {'passed' if result['passed'] else 'FAILED'}")
    for name in lacking:
        print(f"  {name:<38}not applicable: the previous release lacks it")


def _gate(options: argparse.Namespace, targets: list[Target]) -> Verdict:
    target, previous = targets[0], options.previous
    if previous:
        # With another project's wheel, both sides would run the installed one.
        if previous.name.split("-")[0] != (project := options.wheel.name.split("-")[0]):
            raise GateError(f"--previous is {previous}, expected a wheel of {project}")
        print(f"Against {previous.name}:", flush=True)
        trials = _trials(target.backend.name)
        results, lacking = compare(options.wheel, previous, trials, target.device.type)
        if not results:
            raise GateError(f"{previous} has none of the workloads")
        same = "yes" if all(result["same"] for result in results) else "no"
        _print_results(results, lacking)
    else:
        results, lacking, same = [], [], "not applicable"
        print("  No previous release. Speed: not applicable. Same results: not applicable.")
    about = {
        "evidence": {target.name: target.evidence},
        "previous": previous and previous.name,
        "previous_sha256": previous and sha256(previous),
        "limit": LIMIT,
        "same_results": same,
        "not_applicable": lacking,
    }
    return Verdict(all(result["passed"] for result in results), results, about)


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__, needs_wheel=True)
    parser.add_argument("--previous", type=Path, help="the previous release's wheel, if any")
    return run_gate("regression", _gate, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
