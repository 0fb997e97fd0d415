"""Which reports a wheel needs, and what they show of it."""

from dataclasses import dataclass
from typing import Any

from ..build.wheel import Wheel
from ..steps import ReleaseError
from ..variants import supported_ends
from .report import GateError, read_report, sha256

#: The gates that need the wheel's own kind of processor.
HARDWARE_GATES = ("accuracy", "speed", "regression")

MEANINGS = {
    "hardware": "passed the accuracy and speed gates on its hardware",
    "emulated": "passed accuracy cases in an emulator, and has not run on its hardware",
    "none": "was compiled and audited, and has not run at all",
}


@dataclass(frozen=True)
class Gated:
    """A wheel with its reports, each of which passed and was made for its bytes."""

    wheel: Wheel
    #: A key of MEANINGS.
    evidence: str
    reports: dict[str, dict[str, Any]]


def installs_anywhere(wheel: Wheel) -> bool:
    """A CANN plugin loads only beside CANN."""
    return wheel.variant.backend != "ascend"


def gated(wheel: Wheel) -> Gated:
    """Raises if a report is missing, failed or made for other bytes."""
    required = ["audit"]
    if installs_anywhere(wheel):
        required += [f"install-{end.name}" for end in supported_ends()]
    # One hardware report calls for all, so that a failure there cannot pass for less evidence.
    emulated = wheel.report("emulated").exists()
    if any(wheel.report(gate).exists() for gate in HARDWARE_GATES) or not (
        emulated or wheel.variant.is_plugin
    ):
        evidence = "hardware"
        required += HARDWARE_GATES
    else:
        evidence = "emulated" if emulated or installs_anywhere(wheel) else "none"
    if evidence == "emulated" or emulated:
        required.append("emulated")

    reports = {gate: passed_report(wheel, gate) for gate in required}
    for gate in HARDWARE_GATES if evidence == "hardware" else ():
        targets = reports[gate].get("evidence") or {}
        backends = {name.partition(":")[0] for name in targets}
        if backends != {wheel.variant.backend} or set(targets.values()) != {"hardware"}:
            raise ReleaseError(
                f"{wheel.report(gate)} is from {targets}, expected {wheel.variant.backend} hardware"
            )
    return Gated(wheel, evidence, reports)


def passed_report(wheel: Wheel, gate: str) -> dict[str, Any]:
    """The report, if it passed and was made for exactly these bytes."""
    path = wheel.report(gate)
    if not path.exists():
        session = "wheels" if gate == "audit" else "gate"
        raise ReleaseError(
            f"{wheel.path.name} has no {gate} report. "
            f"Run: ci/nox -s {session} -- {wheel.variant.name}"
        )
    try:
        report = read_report(path)
    except GateError as error:
        raise ReleaseError(error) from error
    if (report["wheel"] or {}).get("sha256") != sha256(wheel.path):
        raise ReleaseError(f"{path} was not made for this {wheel.path.name}")
    if report.get("complete") is not True:
        raise ReleaseError(f"{path} is from a partial run of the {report['gate']} gate")
    if report["passed"] is not True:
        raise ReleaseError(f"{wheel.path.name} failed the {report['gate']} gate; see {path}")
    if report["gate"] != gate.partition("-")[0]:
        raise ReleaseError(f"{path} is from the {report['gate']} gate, expected {gate}")
    return report
