"""Gate reports: versioned JSON, bound to the wheel that was checked."""

import hashlib
import json
import platform
import zipfile
from collections.abc import Callable, Mapping
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = "prefillkit-gate-report"
VERSION = 1


class GateError(Exception):
    """The gate cannot give a verdict."""


class Verdict(NamedTuple):
    passed: bool
    results: list[dict[str, Any]]
    #: The report's other fields.
    about: dict[str, Any]


def run_checks(checks: Mapping[str, Callable[[], str]], *faults: type[Exception]) -> Verdict:
    """A check returns what it found, or fails by raising one of `faults`."""
    results = []
    for name, check in checks.items():
        try:
            passed, detail = True, check()
        except faults as error:
            passed, detail = False, str(error)
        print(f"  {name:<14}{'' if passed else 'FAILED: '}{detail}", flush=True)
        results.append({"check": name, "passed": passed, "detail": detail})
    return Verdict(all(result["passed"] for result in results), results, {})


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def require_installed(wheel: Path) -> None:
    """Refuse to vouch for a wheel unless its files are the ones that this interpreter imports."""
    import prefillkit

    try:
        site = Path(str(metadata.distribution(wheel.name.split("-")[0]).locate_file("")))
        archive = zipfile.ZipFile(wheel)
    except (metadata.PackageNotFoundError, OSError, ValueError, zipfile.BadZipFile) as error:
        raise GateError(f"{wheel} is not an installed wheel: {error}") from error
    if Path(prefillkit.__file__).parent != site / "prefillkit":
        raise GateError(f"prefillkit is imported from {prefillkit.__file__}, not from {site}")
    with archive:
        for name in archive.namelist():
            if name.endswith("/") or ".dist-info/" in name:
                continue
            if not (site / name).is_file() or (site / name).read_bytes() != archive.read(name):
                raise GateError(f"the installed {name} is not the one in {wheel.name}")


def clear_report(path: Path) -> None:
    """An earlier pass must not outlive a run that crashes, and a bad path fails before the run."""
    try:
        if path.exists() and not path.is_file():
            raise GateError(f"cannot write the report {path}: expected a plain file")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        _draft_of(path).touch()
        _draft_of(path).unlink()
    except OSError as error:
        raise GateError(f"cannot write the report {path}: {error.strerror}") from error


def _draft_of(path: Path) -> Path:
    return path.with_name(path.name + ".part")


def write_report(
    path: Path,
    gate: str,
    wheel: Path | None,
    passed: bool,
    results: list[dict[str, Any]],
    *,
    complete: bool = True,
    emulator: str | None = None,
    **about: Any,
) -> None:
    report = {
        "format": FORMAT,
        "version": VERSION,
        "gate": gate,
        "passed": passed,
        "wheel": wheel and {"name": wheel.name, "sha256": sha256(wheel)},
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "environment": {
            "machine": platform.machine(),
            "python": platform.python_version(),
            # The audit runs without torch.
            "torch": next((each.version for each in metadata.distributions(name="torch")), None),
            **({"emulator": emulator} if emulator else {}),
        },
        "complete": complete,
        **about,
        "results": results,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    draft.write_text(json.dumps(report, indent=1, allow_nan=False) + "\n")
    draft.replace(path)


def read_report(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise GateError(f"cannot read the report {path}: {error}") from error
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise GateError(f"{path} is not a gate report")
    if report.get("version") != VERSION:
        raise GateError(f"{path} has format version {report.get('version')}, expected {VERSION}")
    return report
