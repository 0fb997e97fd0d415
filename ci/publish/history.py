"""A release's speed as a file that is kept with it, and the files of earlier releases."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from packaging.version import Version
from pydantic import AfterValidator, PositiveFloat
from pydantic.dataclasses import dataclass

from ..gates.evidence import Gated
from ..steps import warn
from .upload import Release

SPEED_FILE = "speed.json"
#: Under dist/, with the files of earlier releases under any names.
FOLDER = "history"
_FORMAT = "prefillkit-release-speed"
_VERSION = 1
_Release = Annotated[str, AfterValidator(lambda text: str(Version(text)))]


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

    release: _Release
    variant: str
    machine: str
    torch: str | None
    threads: int | None
    timings: list[Timing]
    #: The release that it was timed in turns with, and each workload's time over that one's.
    previous: _Release | None
    time_over_previous: dict[str, PositiveFloat]


def _speed(gated: Gated) -> Speed:
    wheel, speed, regression = gated.wheel, gated.reports["speed"], gated.reports["regression"]
    return Speed(
        release=wheel.version,
        variant=wheel.variant.name,
        machine=wheel.machine,
        torch=speed["environment"]["torch"],
        threads=speed.get("threads"),
        timings=speed["results"],
        previous=regression["previous"] and regression["previous"].split("-")[1],
        time_over_previous={each["workload"]: each["ratio"] for each in regression["results"]},
    )


def speeds(release: Release) -> list[Speed]:
    return [_speed(each) for each in release.wheels if each.evidence == "hardware"]


def speed_record(release: Release) -> dict[str, Any]:
    return {"format": _FORMAT, "version": _VERSION, "wheels": list(map(asdict, speeds(release)))}


def _read(path: Path) -> list[Speed]:
    record = json.loads(path.read_bytes())
    if (record["format"], record["version"]) != (_FORMAT, _VERSION):
        raise ValueError(f"it is not version {_VERSION} of {_FORMAT}")
    return [Speed(**wheel) for wheel in record["wheels"]]


def earlier_speeds(dist: Path) -> list[Speed]:
    found = []
    for path in sorted((dist / FOLDER).glob("*.json")):
        try:
            found += _read(path)
        except (OSError, ValueError, LookupError, TypeError) as error:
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
