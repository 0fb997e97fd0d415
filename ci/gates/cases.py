"""The accuracy cases, written once for every backend, the tests and the emulators."""

from prefillkit.ops.runtime import of_each_operator
from prefillkit.ops.runtime.gating.case import Case, Mismatch

__all__ = ["Case", "Mismatch", "all_cases"]


def all_cases() -> list[Case]:
    return [case for module in of_each_operator("*cases") for case in module.cases()]
