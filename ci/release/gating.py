"""Running the gates on built wheels, each installed in a clean room."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..build.images import require_image
from ..build.source import ROOT
from ..build.wheel import Wheel
from ..gates.clean_room import CleanRoom, clean_room, qemu_room
from ..gates.evidence import installs_anywhere, passed_report
from ..gates.report import write_report
from ..steps import ReleaseError, stage
from ..toolchains import conda_prefix
from ..variants import Supported, all_machines, supported_ends
from .baseline import Previous, baseline


def run_gate(
    room: CleanRoom, wheel: Wheel, gate: str, *options: str | Path, module: str = ""
) -> None:
    """`module` is the one in ci.gates that runs it, if that is not named for the gate."""
    kind, report = gate.partition("-")[0], wheel.report(gate)
    # A gate that cannot even start must not leave an earlier pass behind.
    report.unlink(missing_ok=True)
    with stage(f"Gate {wheel.variant.name} {gate}"):
        command = ("-m", f"ci.gates.{module or kind}", f"--wheel={wheel.path}", *options)
        try:
            room.run(*command, f"--report={report}", timed=gate in ("speed", "regression"))
        except ReleaseError as error:
            if not report.exists():
                write_report(report, kind, wheel.path, False, [])
            raise ReleaseError(f"{wheel.path.name} failed the {gate} gate") from error
    passed_report(wheel, gate)


def by_torch(wheels: Sequence[Wheel], end: Supported) -> dict[tuple[str, ...], list[Wheel]]:
    """The wheels that can share a room, by the arguments with which uv installs their torch."""
    groups: dict[tuple[str, ...], list[Wheel]] = defaultdict(list)
    for wheel in wheels:
        index = wheel.variant.torch_index.get(wheel.machine)
        torch = wheel.variant.torch.get(end.name, end.torch)
        groups[(torch, f"--torch-backend={index}") if index else (torch,)].append(wheel)
    return groups


def _gate_installs(core: Wheel, wheels: Sequence[Wheel]) -> None:
    for end in supported_ends():
        python = conda_prefix("python", f"python={end.python}") / "bin" / "python"
        for torch, group in by_torch(wheels, end).items():
            with clean_room(python) as room:
                with stage(f"Install on Python {end.python} with {torch[0]}"):
                    room.install(*torch, *{each.path for each in (core, *group)})
                for wheel in group:
                    run_gate(room, wheel, f"install-{end.name}", "--own-torch")


def gate_on_hardware(room: CleanRoom, wheel: Wheel, previous: Previous | None) -> None:
    backend = f"--backend={wheel.variant.backend}"
    run_gate(room, wheel, "accuracy", backend)
    run_gate(room, wheel, "speed", backend)
    if not wheel.variant.is_plugin:
        room.install(f"{wheel.path}[transformers]")
    earlier = [f"--previous={baseline(wheel, previous, room.folder)}"] if previous else []
    run_gate(room, wheel, "regression", backend, *earlier)


def _gate_in_emulator(room: CleanRoom, wheel: Wheel) -> None:
    # The room cannot install a toolkit, but finds one that is there.
    toolkit = conda_prefix(wheel.variant.name, *wheel.variant.conda)
    cache = ROOT / "build" / "release" / f"emulator-{toolkit.name}"
    run_gate(room, wheel, "emulated", f"--objects={wheel.objects}", f"--cache={cache}")


def gate_under_qemu(core: Wheel) -> None:
    """Another machine's core wheel. Nothing is timed, so its evidence is `emulated`."""
    passed_report(core, "audit")
    for number, end in enumerate(supported_ends()):
        with qemu_room(all_machines()[core.machine], end.python) as room:
            with stage(f"Install on {core.machine} Python {end.python} with {end.torch}"):
                room.install(end.torch, core.path)
            emulator = f"--emulator={room.emulator}"
            run_gate(room, core, f"install-{end.name}", emulator)
            if number == 0:
                run_gate(room, core, "emulated", emulator, module="under_qemu")


def gate_on_simulator(core: Wheel, wheels: Sequence[Wheel], images: Mapping[str, str]) -> None:
    """Load each CANN wheel in its test image, or in one of `images`, and run a few cases there."""
    for wheel in wheels:
        passed_report(wheel, "audit")
        if not (image := images.get(wheel.variant.name, wheel.variant.test_image)):
            raise ValueError(f"{wheel.variant.name} has no test_image; give --base")
        require_image(image)
        with clean_room() as room:
            room.install(core.path, wheel.path)
            run_gate(room, wheel, "emulated", f"--image={image}", module="cann_simulator")


def gate(core: Wheel, wheels: Sequence[Wheel], hardware: bool, previous: Previous) -> None:
    """With `hardware`, plugins run on this machine's device and not in an emulator."""
    for wheel in wheels:
        passed_report(wheel, "audit")
    installable = [wheel for wheel in wheels if installs_anywhere(wheel)]
    if installable:
        _gate_installs(core, installable)
    elif not hardware:
        print("Without --hardware or --simulator, the audit is a CANN wheel's only gate.")
        return
    # On a device each plugin needs its own room, or torch's toolkit would choose among them.
    for together in [[wheel] for wheel in wheels] if hardware else [installable]:
        for torch, group in by_torch(together, supported_ends()[-1]).items():
            with clean_room() as room:
                beside = (each for wheel in group for each in wheel.variant.companions)
                room.install(*torch, *{wheel.path for wheel in (core, *group)}, *beside)
                for wheel in group:
                    if hardware or not wheel.variant.is_plugin:
                        gate_on_hardware(room, wheel, previous)
                    else:
                        _gate_in_emulator(room, wheel)
