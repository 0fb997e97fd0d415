"""`prefillkit doctor`: which backends are in use, what is missing, and what a model needs."""

import platform
from collections.abc import Iterator
from importlib import metadata

import torch

import prefillkit
from prefillkit import ops
from prefillkit._vllm import policy as vllm_policy
from prefillkit.models.versions import NEWEST_TESTED, OLDEST, check_transformers_version, series
from prefillkit.ops.runtime.library.backend import Backend
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.plugins import installed_plugins
from prefillkit.ops.runtime.pytorch.entry_point import entry_points

#: A line of the report: whether all is well, its subject, and what was found.
Finding = tuple[bool, str, str]

_EXTRAS = {"matplotlib": "plot", "transformers": "transformers"}


def _self_test(device: str) -> None:
    x, weight = torch.randn(5, 384).bfloat16(), torch.randn(384, 4).bfloat16()
    results = (
        module.causal_conv1d_qkv(x.to(on), weight.to(on), q_dim=128, k_dim=128, v_dim=128)
        for module, on in ((ops, device), (ops.reference, "cpu"))
    )
    torch.testing.assert_close(*results, check_device=False)


def _cpu() -> Finding:
    try:
        backend = CpuBackend()
        isa, runnable = backend.isa, backend.isas()
        _self_test("cpu")
    except (OSError, ValueError, AssertionError) as error:
        return False, "cpu", str(error)
    text = f"{isa} on {torch.get_num_threads()} threads; this machine runs {', '.join(runnable)}"
    if lacking := [level for level in backend.isas(runnable=False) if level not in runnable]:
        text += f" and lacks {', '.join(lacking)}"
    if isa != runnable[0]:
        text += f"; unset PREFILLKIT_CPU_ISA to use {runnable[0]}"
    return True, "cpu", text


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
                else:
                    instead = "; it runs in plain torch" * operator.endswith("_backward")
                    yield True, kind, f"{operator}: no kernel{instead}"
        # Known without loading, so also before CANN's environment is set.
        if package := plugin.custom_opp_path():
            yield True, "aclnn", f"put first in ASCEND_CUSTOM_OPP_PATH: {package}"


def _accelerator(subject: str, device_type: str) -> Finding:
    module = getattr(torch, device_type, None)
    if module is None or not module.is_available():
        return True, subject, "torch sees no device"
    try:
        _self_test(device_type)
    except (RuntimeError, ValueError, AssertionError) as error:
        return False, subject, str(error)
    return True, subject, f"runs on {module.get_device_name()}"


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
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def doctor(model: str | None = None, ranks: int = 1) -> bool:
    """Print the findings, and return whether everything that should work does."""
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    findings = [
        (True, "prefillkit", f"{prefillkit.__version__} ({versions}, {platform.machine()})"),
        _cpu(),
        _accelerator("cuda", "cuda"),
        _accelerator("ascend", "npu"),
        *_plugins(),
        *_extras(),
        (True, "vllm", vllm_policy.status()),
        *(() if model is None else _model(model, ranks)),
    ]
    for well, subject, text in findings:
        print(f"{subject:<13}{'' if well else 'PROBLEM: '}{text}")
    return all(well for well, _, _ in findings)
