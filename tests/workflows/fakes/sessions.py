"""In place of ci/nox. It runs the real release code, but for builds, gates and signing."""

import fcntl
import json
import os
import platform
import re
import shutil
import sys
import tempfile
import venv
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

WORLD = Path(os.environ["WORLD"])
REAL = ("preflight", "history", "publish", "verify", "announce")
DOCTOR = "from importlib import metadata\nprint([each.name for each in metadata.distributions()])"


def build(source, dist, variant):
    from ci.gates.report import sha256
    from tests.ci.release.fakes import make_wheel, report

    # The real sdist, made once for all jobs.
    kept = WORLD / "sdists" / "-".join((source.commit, *source.dropped_extras)) / source.sdist_name
    with (WORLD / "sdist.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        sdist = kept if kept.exists() else source.build_sdist(kept.parent)
    files, headers = {}, f"Project-URL: Source, {source.repository}\n"
    if variant == "cpu":
        files["prefillkit/__main__.py"] = DOCTOR
        for name in sorted({"cu12", "cu13"} - set(source.dropped_extras)):
            headers += (
                f'Provides-Extra: {name}\nRequires-Dist: prefillkit-{name}; extra == "{name}"\n'
            )
    wheel = make_wheel(dist, variant, source.version, files, headers)
    shutil.copy(sdist, dist)
    origin = {"sdist_sha256": sha256(sdist), "commit": source.commit, "builder": "host"}
    report(wheel, "audit", gcc="13.4.0", **origin)


def gate(source, dist, variant, arguments):
    from ci.build.wheel import built_wheels
    from ci.gates.evidence import passed_report
    from ci.variants import variant_named
    from tests.ci.release.fakes import pass_gates, report

    needed = [variant_named("cpu"), variant_named(variant)]
    _, wheel = built_wheels(dist, source.version, needed, [platform.machine()])
    passed_report(wheel, "audit")
    # The build's own report must be the one that travels on.
    audit = wheel.report("audit").read_bytes()
    pass_gates(wheel, wheel.path, source.commit, "--hardware" in arguments)
    wheel.report("audit").write_bytes(audit)
    if "--simulator" in arguments:
        report(wheel, "emulated")


@contextmanager
def room_without_torch():
    from ci.gates.clean_room import CleanRoom

    with tempfile.TemporaryDirectory() as name:
        room = CleanRoom(Path(name))
        venv.create(room.folder / "venv", symlinks=True)
        (site,) = room.folder.glob("venv/lib/*/site-packages")
        (site / "pip").symlink_to(Path(find_spec("pip").origin).parent)
        for program in ("examples/quickstart.py", "ci/gates/install.py"):
            (room.folder / program).parent.mkdir(parents=True)
            (room.folder / program).write_text("import prefillkit")
        yield room


def sign(path):
    attestation = path.with_name(f"{path.name}.publish.attestation")
    attestation.write_text("{}")
    return attestation


def run_real(session, arguments):
    from ci.publish import install_back, upload
    from ci.release import command, pipeline

    pipeline.clean_room = install_back.clean_room = room_without_torch
    upload._attest, install_back._WAIT_SECONDS = sign, 0
    return command.main(session, *arguments)


def run_fake(session, arguments):
    from ci.build.source import Source

    dropped = next((e.split("=")[1] for e in arguments if e.startswith("--drop-extras=")), "")
    source = replace(Source.read(), dropped_extras=tuple(filter(None, dropped.split(","))))
    for variant in (each for each in arguments if not each.startswith("-")):
        if session == "wheels":
            build(source, source.root / "dist", variant)
        else:
            gate(source, source.root / "dist", variant, arguments)


def main(flag, session, separator="--", *arguments):
    assert (flag, separator) == ("-s", "--")
    machine = "aarch64" if re.search("-arm|-aarch64", os.environ.get("RUNS_ON", "")) else "x86_64"
    platform.machine = lambda: machine
    # For pip and uv.
    os.environ["_PYTHON_HOST_PLATFORM"] = f"linux-{machine}"
    with (WORLD / "calls").open("a") as calls:
        print(json.dumps([session, machine, *arguments]), file=calls)
    if (broken := os.environ.get("BROKEN")) and set(broken.split()) <= {session, *arguments}:
        return f"{broken} is broken"
    if os.environ.get("ONLY_NOTE_CALLS"):
        return 0
    if session in REAL:
        return run_real(session, arguments)
    return run_fake(session, arguments) if session in ("wheels", "gate") else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
