"""`prefillkit doctor`: which backends are in use, what is missing, and what a model needs."""

import os
import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from itertools import chain

import torch
from torch.utils import collect_env

import prefillkit
from prefillkit._self_test import try_operators
from prefillkit._vllm import policy as vllm_policy
from prefillkit.models.versions import NEWEST_TESTED, OLDEST, check_transformers_version, series
from prefillkit.ops.runtime.library.backend import Backend
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.plugins import installed_plugins
from prefillkit.ops.runtime.pytorch.entry_point import entry_points

#: A line of the report: whether all is well, its subject, and what was found.
Finding = tuple[bool, str, str]

_EXTRAS = {"matplotlib": "plot", "transformers": "transformers"}
#: Packages that change what runs on an accelerator.
_NEIGHBOURS = ("triton", "torch_npu", "fla-core", "causal-conv1d", "kernels")


def _operators(device: torch.device) -> Iterator[Finding]:
    by_problem: dict[str | None, list[str]] = {}
    for operator, problem in try_operators(device):
        by_problem.setdefault(problem, []).append(operator)
    for problem, operators in by_problem.items():
        verdict = problem or "they match the reference"
        yield not problem, str(device), f"{', '.join(operators)}: {verdict}"


def _cpu() -> Iterator[Finding]:
    try:
        backend = CpuBackend()
        isa, runnable = backend.isa, backend.isas()
    except (OSError, ValueError) as error:
        yield False, "cpu", str(error)
        return
    text = f"{isa}, threads: {torch.get_num_threads()}; this machine runs {', '.join(runnable)}"
    if lacking := [level for level in backend.isas(runnable=False) if level not in runnable]:
        text += f" and lacks {', '.join(lacking)}"
    if isa != runnable[0]:
        text += f"; unset PREFILLKIT_CPU_ISA to use {runnable[0]}"
    yield True, "cpu", text
    yield from _operators(torch.device("cpu"))


def _plugins() -> Iterator[Finding]:
    for plugin in installed_plugins():
        try:
            backend = plugin.load(Backend)
        except RuntimeError as error:
            yield False, "plugin", str(error)
        else:
            label = f"prefillkit-{plugin.variant} {plugin.version}"
            yield True, "plugin", f"{label} loads, ABI {backend.abi_version}"
            for operator, entry in entry_points().items():
                if takes := entry.takes.get(kind := str(plugin.backend)):
                    yield True, kind, f"{operator}: {entry.absence(backend) or takes}"
                elif kind != "cuda" or "triton" not in entry.takes:
                    instead = "; it runs in plain torch" * operator.endswith("_backward")
                    yield True, kind, f"{operator}: no kernel{instead}"
        # Known without loading, so also before CANN's environment is set.
        if package := plugin.custom_opp_path():
            yield True, "aclnn", f"put first in ASCEND_CUSTOM_OPP_PATH: {package}"


def _gpu(device: torch.device) -> str:
    gpu = torch.cuda.get_device_properties(device)
    driver = collect_env.get_nvidia_driver_version(collect_env.run)  # type: ignore[no-untyped-call]
    chip = f"sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors"
    return f"{gpu.name}, {chip}; driver {driver or 'unknown'}, CUDA {torch.version.cuda} in torch"


def _npu(device: torch.device) -> str:
    npu = getattr(torch, device.type)
    return f"{npu.get_device_name(device.index)}; CANN {npu.utils.get_cann_version('CANN')}"


def _accelerators(
    subject: str, kind: str, name: Callable[[torch.device], str]
) -> Iterator[Finding]:
    module = getattr(torch, kind, None)
    if module is None or not module.is_available():
        yield True, subject, "torch sees no device"
        return
    for device in (torch.device(kind, index) for index in range(module.device_count())):
        yield True, str(device), name(device)
        yield from _operators(device)


def _triton() -> Iterator[Finding]:
    if torch.cuda.is_available():
        for operator, entry in entry_points().items():
            if takes := entry.takes.get("triton"):
                yield True, "triton", f"{operator}: {takes}"


def _surroundings() -> Iterator[Finding]:
    yield True, "system", platform.platform()
    found = (each for name in _NEIGHBOURS for each in metadata.distributions(name=name))
    if versions := dict.fromkeys(f"{each.name} {each.version}" for each in found):
        yield True, "beside", ", ".join(versions)
    for name in sorted(name for name in os.environ if name.startswith("PREFILLKIT_")):
        yield True, "variable", f"{name}={os.environ[name]}"


def _extras() -> Iterator[Finding]:
    for package, extra in _EXTRAS.items():
        install = f'pip install "prefillkit[{extra}]"'
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            yield True, package, f"not installed; optional: {install}"
            continue
        # The operators work beside any release, so another one is no problem in itself.
        if package == "transformers" and series(version) < series(OLDEST):
            version += f"; patch and parallelize need {OLDEST} or later: {install}"
        elif package == "transformers" and series(version) > series(NEWEST_TESTED):
            version += f"; tested up to {NEWEST_TESTED}, so patch and parallelize check it first"
        yield True, package, version


def _model(name_or_folder: str, ranks: int) -> Iterator[Finding]:
    try:
        check_transformers_version()
        from prefillkit.distributed.splitting.needs import needs_of

        needs = needs_of(name_or_folder, ranks)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        yield False, "model", str(error)
        return
    yield True, "checked", needs.checked
    yield True, "model", f"{needs.model}; besides activations, each rank needs:"
    for mesh in needs.meshes:
        text = f"{_size(mesh.weights)} of weights"
        if mesh.weights_with_ep is not None:
            text += f" ({_size(mesh.weights_with_ep)} with expert_parallel=True)"
        text += f", and {_size(mesh.cache_a_token)} of cache a token"
        yield True, f"cp{mesh.cp_size} x tp{mesh.tp_size} ", text


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.{int(unit != 'B')}f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def doctor(model: str | None = None, ranks: int = 1) -> bool:
    """Print the findings, and return whether everything that should work does."""
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    findings = chain(
        [(True, "prefillkit", f"{prefillkit.__version__} ({versions}, {platform.machine()})")],
        _surroundings(),
        _plugins(),
        _triton(),
        _extras(),
        [(True, "vllm", vllm_policy.status())],
        _cpu(),
        _accelerators("cuda", "cuda", _gpu),
        _accelerators("ascend", "npu", _npu),
        () if model is None else _model(model, ranks),
    )
    all_well = True
    for well, subject, text in findings:
        # As they come, and the versions first, because a kernel may crash or hang.
        print(f"{subject:<13}{'' if well else 'PROBLEM: '}{text}", flush=True)
        all_well &= well
    return all_well
