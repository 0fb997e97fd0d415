import re

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from ci.gates.accuracy import judge
from ci.gates.cuda.machine_code import kernel_name
from ci.gates.targets import Target


def target_of(gpu):
    return Target.emulated("emulator", gpu)


def outcome(spec, gpu):
    case = spec.named("test")
    return judge(case, case.prepare(), target_of(gpu))


def assert_passes(spec, gpu):
    result = outcome(spec, gpu)
    assert result.status == "passed", result.detail


def kernels_run(gpu):
    return [kernel_name(launch.kernel) for launch in gpu.launches]


def faulty(build, kernel, pattern, replacement, mode=Mode.CHECK_RACES):
    """An H100, with this substitution in the PTX of every kernel of this name."""
    head, *entries = build.ptx(90).split(".entry ")
    changed = [
        re.sub(pattern, replacement, entry) if kernel_name(entry.split("(")[0]) == kernel else entry
        for entry in entries
    ]
    assert changed != entries, "the fault was not planted"
    return EmulatedGpu(build, H100, mode, ".entry ".join([head, *changed]))


def with_context(gpu, **fields):
    """As a C caller that sets these fields of its context."""
    usual = gpu.context

    def context(device):
        made = usual(device)
        for name, value in fields.items():
            setattr(made, name, value)
        return made

    gpu.context = context
    return gpu


def with_wrong_exp(build, kernel):
    return faulty(build, kernel, r"ex2\.approx\.ftz\.f32", "abs.f32", Mode.BOUNDS_ONLY)
