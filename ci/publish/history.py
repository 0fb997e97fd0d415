"""A release's speed as a file that is kept with it, and the files of earlier releases."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from ..gates.evidence import Gated
from ..steps import warn
from .upload import Release

SPEED_FILE = "speed.json"
#: Under dist/, with the files of earlier releases under any names.
FOLDER = "history"
_FORMAT = "prefillkit-release-speed"
_VERSION = 1


@dataclass(frozen=True)
class Timing:
    target: str
    workload: str
    milliseconds: float
    speedup: float
    share_of_limit: float


@dataclass(frozen=True)
class Speed:
    """Of one wheel in one release."""

    release: str
    variant: str
    machine: str
    torch: str | None
    threads: int | None
    timings: list[Timing]
    #: The release that it was timed in turns with, and each workload's time over that one's.
    previous: str | None
    time_over_previous: dict[str, float]


def _timing(result: dict[str, Any]) -> Timing:
    figures = (float(result[key]) for key in ("milliseconds", "speedup", "share_of_limit"))
    return Timing(str(result["target"]), str(result["workload"]), *figures)


def _speed(gated: Gated) -> Speed:
    wheel, speed, regression = gated.wheel, gated.reports["speed"], gated.reports["regression"]
    return Speed(
        release=wheel.version,
        variant=wheel.variant.name,
        machine=wheel.machine,
        torch=speed["environment"]["torch"],
        threads=speed.get("threads"),
        timings=[_timing(result) for result in speed["results"]],
        previous=regression["previous"] and regression["previous"].split("-")[1],
        time_over_previous={each["workload"]: each["ratio"] for each in regression["results"]},
    )


def speeds(release: Release) -> list[Speed]:
    return [_speed(each) for each in release.wheels if each.evidence == "hardware"]


def speed_record(release: Release) -> dict[str, Any]:
    return {"format": _FORMAT, "version": _VERSION, "wheels": list(map(asdict, speeds(release)))}


def _read(path: Path) -> Iterator[Speed]:
    record = json.loads(path.read_bytes())
    if (record["format"], record["version"]) != (_FORMAT, _VERSION):
        raise ValueError(f"it is not version {_VERSION} of {_FORMAT}")
    for wheel in record["wheels"]:
        ratios = {name: float(ratio) for name, ratio in wheel["time_over_previous"].items()}
        if not all(ratio > 0 for ratio in ratios.values()):
            raise ValueError("a ratio of times is not positive")
        yield Speed(
            str(Version(wheel["release"])),
            **{key: wheel[key] for key in ("variant", "machine", "torch", "threads")},
            timings=[_timing(each) for each in wheel["timings"]],
            previous=wheel["previous"] and str(Version(wheel["previous"])),
            time_over_previous=ratios,
        )


def earlier_speeds(dist: Path) -> list[Speed]:
    found = []
    for path in sorted((dist / FOLDER).glob("*.json")):
        try:
            found += list(_read(path))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            # A published file may be beyond repair, and must not stop every later release.
            warn(f"The report leaves out {path.name}, which cannot be read: {error!r}")
    return found


def leading_to(speed: Speed, earlier: list[Speed]) -> list[Speed]:
    """That wheel's releases up to this one, oldest first."""
    same_wheel = {
        Version(each.release): each
        for each in (*earlier, speed)
        if (each.variant, each.machine) == (speed.variant, speed.machine)
    }
    return [same_wheel[each] for each in sorted(same_wheel) if each <= Version(speed.release)]


def relative_times(releases: list[Speed], workload: str) -> dict[str, float]:
    """Each release's time over the last one's, as far back as they were timed in turns."""
    release, time = releases[-1].release, 1.0
    times = {release: time}
    for speed in reversed(releases):
        if speed.release == release and speed.previous and workload in speed.time_over_previous:
            release, time = speed.previous, time / speed.time_over_previous[workload]
            times[release] = time
    return dict(reversed(times.items()))
