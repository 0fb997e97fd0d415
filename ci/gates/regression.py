"""The regression gate: a wheel's speed and results against the previous release's."""

import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from prefillkit.bench.shapes import Use

from .command import gate_parser, run_gate
from .comparison import CALL_LIMIT, LIMIT, Comparison
from .report import GateError, sha256, write_report
from .targets import Target, workloads_for
from .workload_server import LACKING

_SITTINGS = 3


@dataclass(frozen=True)
class _Side:
    wheel: Path
    process: "subprocess.Popen[bytes]"

    def ask(self, request: str) -> str:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"{request}\n".encode())
        if not (answer := self.process.stdout.readline()):
            raise GateError(f"{self.wheel} stopped while running the workloads")
        return answer.decode().strip()


def _round(ours: _Side, theirs: _Side) -> float:
    for side in (ours, theirs):
        side.ask("move")
    # Strictly in turns: a side that ran twice in a row would find its data still in the cache.
    seconds = [float(side.ask("time")) for side in (ours, theirs) * 2]
    return min(seconds[::2]) / min(seconds[1::2])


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
    wheel: Path, previous: Path, limits: Mapping[str, float], device_type: str
) -> tuple[list[dict[str, Any]], list[str]]:
    """A result for each workload in `limits` that both have, and the names of the rest."""
    comparisons, same = {name: Comparison(limit) for name, limit in limits.items()}, {}
    for _ in range(_SITTINGS):
        if not (undecided := [name for name, each in comparisons.items() if not each.cleared]):
            break
        with _side(wheel, device_type) as ours, _side(previous, device_type) as theirs:
            for name in undecided:
                if (digest := ours.ask(name)) == LACKING:
                    raise GateError(f"{wheel} lacks the operator of {name}")
                if (earlier := theirs.ask(name)) == LACKING:
                    del comparisons[name]
                    continue
                same[name] = digest == earlier
                comparisons[name].sit(lambda: _round(ours, theirs))
    results = [
        {"workload": name, **asdict(each.interval), "limit": each.limit}
        | {"passed": each.passed, "same": same[name]}
        for name, each in comparisons.items()
    ]
    return results, [name for name in limits if name not in comparisons]


def _limits(backend: str) -> dict[str, float]:
    tiny = workloads_for(backend, Use.TINY) if backend == "cpu" else []
    headline = workloads_for(backend, Use.HEADLINE)
    return dict.fromkeys(headline, LIMIT) | dict.fromkeys(tiny, CALL_LIMIT)


def _print_results(results: Sequence[dict[str, Any]], lacking: Sequence[str]) -> None:
    for result in results:
        line = "  {workload:<26}{ratio:.3f} of its time ({low:.3f} to {high:.3f}, {rounds} rounds)"
        bits = "same bits" if result["same"] else "other bits"
        print(f"{line.format(**result)}, {bits}: {'passed' if result['passed'] else 'FAILED'}")
    for name in lacking:
        print(f"  {name:<26}not applicable: the previous release lacks it")


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__)
    parser.add_argument("--previous", type=Path, help="the previous release's wheel, if any")
    options = parser.parse_args(argv)
    if not options.wheel:
        parser.error("--wheel is required")

    def gate(targets: list[Target]) -> bool:
        target, previous = targets[0], options.previous
        if previous:
            # With another project's wheel, both sides would run the installed one.
            if previous.name.split("-")[0] != (project := options.wheel.name.split("-")[0]):
                raise GateError(f"--previous is {previous}, expected a wheel of {project}")
            print(f"Against {previous.name}:", flush=True)
            limits = _limits(target.backend.name)
            results, lacking = compare(options.wheel, previous, limits, target.device.type)
            if not results:
                raise GateError(f"{previous} has none of the workloads")
            same = "yes" if all(result["same"] for result in results) else "no"
            _print_results(results, lacking)
        else:
            results, lacking, same = [], [], "not applicable"
            print("  No previous release. Speed: not applicable. Same results: not applicable.")
        passed = all(result["passed"] for result in results)
        if options.report:
            write_report(
                options.report,
                "regression",
                options.wheel,
                passed,
                results,
                complete=True,
                evidence={target.name: target.evidence},
                previous=previous and previous.name,
                previous_sha256=previous and sha256(previous),
                limit=LIMIT,
                same_results=same,
                not_applicable=lacking,
            )
        return passed

    return run_gate(options, gate)


if __name__ == "__main__":
    sys.exit(main())
