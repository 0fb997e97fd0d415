"""What goes beside a release's files: a manifest, checksums, an SBOM, notes and its speed."""

import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from ..gates.evidence import MEANINGS, Gated
from ..gates.report import sha256
from ..steps import ReleaseError
from .history import SPEED_FILE, speed_record
from .page import report_page
from .upload import Release

NOTES = "NOTES.md"
_MANIFEST_VERSION = 1
_NOT_APPLICABLE = "not applicable"


def _wheel_entry(gated: Gated) -> dict[str, Any]:
    wheel, audit = gated.wheel, gated.reports["audit"]
    regression = gated.reports.get("regression", {})
    return {
        "name": wheel.path.name,
        "sha256": sha256(wheel.path),
        "bytes": wheel.path.stat().st_size,
        "variant": wheel.variant.name,
        "machine": wheel.machine,
        "commit": audit["commit"],
        "builder": audit["builder"],
        # The key is part of the stored format.
        "stand_in_compiler": wheel.is_from_fake(),
        "built_twice": any(result["check"] == "reproducible" for result in audit["results"]),
        "evidence": gated.evidence,
        "previous": regression.get("previous"),
        "same_results_as_previous": regression.get("same_results", _NOT_APPLICABLE),
        "reports": {gate: sha256(wheel.report(gate)) for gate in gated.reports},
    }


def manifest(release: Release, waived: bool) -> dict[str, Any]:
    return {
        "format": "prefillkit-release-manifest",
        "version": _MANIFEST_VERSION,
        "release": release.source.version,
        "released_without_hardware": [
            e.wheel.path.name for e in release.without_hardware if waived
        ],
        "sdist": {"name": release.sdist.name, "sha256": sha256(release.sdist)},
        "wheels": [_wheel_entry(each) for each in release.wheels],
    }


def _embedded(gated: Gated) -> Iterator[tuple[str, str | None, str]]:
    """The name, version and licence of what is compiled or linked into the library."""
    variant = gated.wheel.variant
    vendor_licence = variant.license.partition(" AND ")[2]
    if variant.backend == "ascend":
        yield "pto-isa", None, vendor_licence
        return
    yield "libstdc++", gated.reports["audit"]["gcc"], "GPL-3.0-or-later WITH GCC-exception-3.1"
    if variant.backend == "cuda":
        yield "cuda-cudart", variant.toolkit, vendor_licence


def sbom(release: Release) -> dict[str, Any]:
    """CycloneDX. What a wheel embeds is nested in it, and what pip adds is a dependency."""
    components, dependencies, required = [], [], set()
    for each in release.wheels:
        wheel, name = each.wheel, each.wheel.path.name
        embedded = [
            {"type": "library", "name": part, "licenses": [{"expression": licence}]}
            | ({"version": version} if version else {})
            for part, version, licence in _embedded(each)
        ]
        components.append(
            {
                "type": "library",
                "bom-ref": name,
                "name": wheel.variant.project,
                "version": wheel.version,
                "purl": f"pkg:pypi/{wheel.variant.project}@{wheel.version}?file_name={name}",
                "hashes": [{"alg": "SHA-256", "content": sha256(wheel.path)}],
                "licenses": [{"expression": wheel.variant.license}],
                "components": embedded,
            }
        )
        requirements = map(Requirement, wheel.metadata().get_all("Requires-Dist", []))
        needed = sorted(requirement.name for requirement in requirements if not requirement.marker)
        dependencies.append({"ref": name, "dependsOn": needed})
        required.update(needed)
    components += [
        {"type": "library", "bom-ref": name, "name": name, "purl": f"pkg:pypi/{name}"}
        for name in sorted(required)
    ]
    whole = {"type": "library", "name": "prefillkit", "version": release.source.version}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_OID, _checksums(release)).urn,
        "version": 1,
        "metadata": {"component": whole},
        "components": components,
        "dependencies": dependencies,
    }


def notes(release: Release, waived: bool) -> str:
    changes, links = release.source.changes(), release.source.links
    lines = [
        f"# prefillkit {release.source.version}",
        "",
        (links.made_absolute(changes) if links else changes)
        or "CHANGELOG.md has no entry for this version.",
        "",
        "## Wheels",
        "",
        "| Wheel | Evidence | Same results as the previous release, bit for bit |",
        "|---|---|---|",
    ]
    for entry in map(_wheel_entry, release.wheels):
        lines.append("| `{name}` | {evidence} | {same_results_as_previous} |".format(**entry))
    for each in release.wheels:
        if each.wheel.is_from_fake():
            lines += [
                "",
                f"**A fake compiler built `{each.wheel.path.name}`.** Never install it.",
            ]
    for warning in release.warnings:
        lines += ["", warning]
    if waived and release.without_hardware:
        lines += ["", "**Released without evidence from hardware**, by `--allow-no-hardware`:", ""]
        lines += (
            f"- `{e.wheel.path.name}` {MEANINGS[e.evidence]}." for e in release.without_hardware
        )
    return "\n".join(lines) + "\n"


def _checksums(release: Release) -> str:
    return "".join(f"{sha256(path)}  {path.name}\n" for path in release.files)


def write_attachments(release: Release, waived: bool) -> list[Path]:
    """`waived` says that a real index gets wheels without evidence from hardware."""
    attachments = {
        "manifest.json": json.dumps(manifest(release, waived), indent=1) + "\n",
        "SHA256SUMS": _checksums(release),
        "sbom.cdx.json": json.dumps(sbom(release), indent=1) + "\n",
        NOTES: notes(release, waived),
        "report.html": report_page(release),
        SPEED_FILE: json.dumps(speed_record(release), indent=1) + "\n",
    }
    written = []
    for name, text in attachments.items():
        draft = release.sdist.with_name(f"{name}.part")
        draft.write_text(text, encoding="utf-8")
        written.append(draft.replace(draft.with_name(name)))
    return written


def published_files(dist: Path, version: str) -> list[Path]:
    """The wheels and the sdist that `publish` last recorded here, if they are unchanged."""
    path = dist / "manifest.json"
    try:
        record = json.loads(path.read_bytes())
        if record["release"] != version:
            raise ValueError(f"it is of {record['release']}, expected {version}")
        files = {dist / e["name"]: e["sha256"] for e in (*record["wheels"], record["sdist"])}
        if changed := [file.name for file, digest in files.items() if sha256(file) != digest]:
            raise ValueError(f"{', '.join(changed)} changed since")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ReleaseError(f"cannot use {path}: {error}. Run: ci/nox -s publish") from error
    return list(files)


def attached_files(dist: Path) -> list[Path]:
    """All but the notes, which are the release's text."""
    names = ("SHA256SUMS", "manifest.json", "sbom.cdx.json", "report.html", SPEED_FILE)
    return [dist / name for name in names]
