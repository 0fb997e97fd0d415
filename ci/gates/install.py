"""The install gate: a wheel loads, runs and reports errors with this Python and torch."""

import argparse
import ctypes
import sys
from collections.abc import Callable, Sequence

import torch

from prefillkit import ops
from prefillkit.ops.runtime.library.backend import Backend
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.cuda import load_cuda
from prefillkit.ops.runtime.library.plugins import find_plugin

from .accuracy import judge
from .cases import Mismatch, all_cases
from .command import gate_parser, run_gate
from .report import Verdict, run_checks
from .targets import Target
from .under_qemu import affordable_cases

#: Of each operator's quick cases, every so-manyth is run. The accuracy gate runs them all.
_CASE_STEP = 25


def _expect_value_error(call: Callable[[], object]) -> str:
    try:
        call()
    except ValueError as error:
        return f"ValueError: {error}"
    raise Mismatch("bad input was accepted")


def native_error(backend: Backend) -> str:
    """The library throws and catches a C++ exception, which a badly linked one cannot."""
    empty = ctypes.byref(ctypes.c_int64(0))
    return _expect_value_error(lambda: backend.check(backend.library.pk_conv1d_qkv(empty, empty)))


def _python_error() -> str:
    x = torch.ones(128, 128, dtype=torch.bfloat16)
    return _expect_value_error(lambda: ops.fused_transpose_split_quant(x, [1]))


def _operators(target: Target, emulated: bool) -> str:
    quick = affordable_cases() if emulated else [case for case in all_cases() if not case.large]
    operators = dict.fromkeys(case.operator for case in quick)
    groups = ([case for case in quick if case.operator == name] for name in operators)
    chosen = (case for group in groups for case in group[::_CASE_STEP])
    results = [judge(case, case.prepare(), target) for case in chosen]
    for result in results:
        if result.status != "passed":
            raise Mismatch(f"{result.case}: {result.detail}")
    return f"{len(results)} cases of {len(operators)} operators passed on {target.name}"


def _chosen_by_torch(variant: str) -> str:
    """Beside a torch for another CUDA, the gate would pass a pair that no user has."""
    if f"cu{str(torch.version.cuda).partition('.')[0]}" != variant:
        raise Mismatch(f"torch {torch.__version__} is for CUDA {torch.version.cuda}, not {variant}")
    return f"{torch.__version__}, for CUDA {torch.version.cuda}, picks {load_cuda().project}"


def _checks(options: argparse.Namespace, target: Target) -> dict[str, Callable[[], str]]:
    variant = options.wheel.name.split("-")[0].partition("_")[2]
    if not variant:
        return {
            "operators": lambda: _operators(target, bool(options.emulator)),
            "Python error": _python_error,
            "native error": lambda: native_error(CpuBackend()),
        }
    return {
        **({"torch": lambda: _chosen_by_torch(variant)} if options.own_torch else {}),
        "plugin": lambda: f"loads, with ABI {find_plugin(variant).load(Backend).abi_version}",
        "native error": lambda: native_error(find_plugin(variant).load(Backend)),
    }


def _gate(options: argparse.Namespace, targets: list[Target]) -> Verdict:
    verdict = run_checks(_checks(options, targets[0]), Mismatch, RuntimeError)
    return verdict._replace(about={"emulator": options.emulator})


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__, needs_wheel=True)
    parser.add_argument("--emulator", help="what runs this Python, if not the machine itself")
    parser.add_argument("--own-torch", action="store_true", help="torch must be for its CUDA")
    return run_gate("install", _gate, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
