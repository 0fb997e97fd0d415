"""The Ascend sessions. docs/ascend.md describes what they check."""

import nox

from ..build.plugins import stage
from ..environments import BUILD, ROOT, share_environment
from ..variants import all_variants, this_machine


@nox.session
def ascend(session: nox.Session) -> None:
    """Run the Ascend kernels without an NPU, and their speed gate. Arguments go to pytest."""
    share_environment(session)
    # The gate comes first, and so installs the compiler before the test workers want it.
    session.run("python", "-m", "ci.gates.ascend")
    session.run("python", "-m", "ci.emulators.cann.host_or_device")
    session.run("pytest", "-n2", "tests/ascend", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session
def ascend_npu(session: nox.Session) -> None:
    """Build a CANN plugin, such as `-- cann91`, and run the accuracy and speed gates on an NPU."""
    variants = {name: each for name, each in all_variants().items() if each.backend == "ascend"}
    if len(session.posargs) != 1 or session.posargs[0] not in variants:
        session.error(f"name the plugin for this machine's CANN after --: {' or '.join(variants)}")
    name = session.posargs[0]
    source = stage(variants[name], ROOT, BUILD / "plugins" / name)
    # The plugin comes first, so that a machine without CANN is told at once.
    session.install("--quiet", f"--reinstall-package=prefillkit-{name}", str(source))
    index = variants[name].torch_index.get(this_machine().name)
    beside = [*variants[name].companions, *([f"--torch-backend={index}"] if index else [])]
    session.install("--quiet", "--reinstall-package=prefillkit", str(ROOT), *beside)
    for gate in ("accuracy", "speed"):
        report = BUILD / "reports" / f"{name}-{gate}.json"
        session.run("python", "-m", f"ci.gates.{gate}", "--backend=ascend", f"--report={report}")
