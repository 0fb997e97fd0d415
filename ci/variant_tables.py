"""What is derived from the variant matrix: the workflows' jobs, the extras and the docs' table."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .variants import Variant, all_machines, all_variants

_ROOT = Path(__file__).parent.parent
_BLOCK = re.compile(r"(Written by `python -m ci\.variant_tables write`[^\n]*\n).*?^$", re.M | re.S)


def jobs(
    on_hardware: Sequence[str], only: Sequence[str] = (), cann: bool = True
) -> dict[str, list[dict[str, str]]]:
    """Matrices for GitHub. `on_hardware` names the wheels that have a runner, as cu13-x86_64.
    With `only`, the other wheels have no jobs. Without it, `cann` says whether CANN's do."""
    plugins = {name for name, variant in all_variants().items() if variant.is_plugin}
    every = {
        f"{name}-{machine.name}": {
            "variant": name,
            "machine": machine.name,
            "runner": machine.runner,
        }
        for name in all_variants()
        for machine in all_machines().values()
    }
    known = [label for label, job in every.items() if job["variant"] in plugins]
    if unknown := [label for label in on_hardware if label not in known]:
        raise ValueError(f"the hardware runners include {unknown}, expected some of {known}")
    if unknown := [label for label in only if label not in every]:
        raise ValueError(f"the wheels include {unknown}, expected some of {list(every)}")
    only = only or [label for label in every if cann or not label.startswith("cann")]
    every = {label: job for label, job in every.items() if label in only}
    return {
        "build": list(every.values()),
        "hosted": [job for label, job in every.items() if label not in on_hardware],
        "hardware": [job for label, job in every.items() if label in on_hardware],
        "cann": [job for job in every.values() if job["variant"].startswith("cann")],
    }


def _extras() -> Iterator[str]:
    for variant in all_variants().values():
        if variant.is_plugin:
            requirements = [f"{variant.project}>=0.1", *variant.requires]
            yield f"{variant.name} = {json.dumps(requirements)}"


def _serves(variant: Variant) -> str:
    if variant.backend == "cuda":
        # The chips between the listed ones, such as sm_86, run an earlier one's code.
        oldest = min(int(number) for number in re.findall(r"\d+", " ".join(variant.architectures)))
        major = variant.toolkit.split(".")[0]
        return f"NVIDIA sm_{oldest} and later, with a torch for CUDA {major}"
    if variant.backend == "ascend":
        requirements = ", ".join(f"`{each}`" for each in variant.companions)
        return f"Ascend A2 and A3, with CANN {variant.toolkit} and {requirements}"
    return "The CPU"


def _table() -> Iterator[str]:
    yield from ("| For | Command | Least glibc |", "|---|---|---|")
    for variant in all_variants().values():
        package = f'"prefillkit[{variant.name}]"' if variant.is_plugin else "prefillkit"
        glibc = variant.manylinux.removeprefix("manylinux_").replace("_", ".")
        yield f"| {_serves(variant)} | `pip install {package}` | {glibc} |"


def generated_files() -> dict[Path, str]:
    """What each file should hold. A block runs from its notice to the next empty line."""

    def filled(path: Path, lines: Iterator[str]) -> str:
        block = "".join(f"{line}\n" for line in lines)
        return _BLOCK.sub(lambda found: found[1] + block, path.read_text(encoding="utf-8"))

    blocks = {_ROOT / "pyproject.toml": _extras(), _ROOT / "docs" / "installing.md": _table()}
    return {path: filled(path, lines) for path, lines in blocks.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ci.variant_tables", description=__doc__)
    parser.add_argument("action", choices=("jobs", "write"))
    parser.add_argument("--hardware", default="", help="the wheels that have a runner")
    parser.add_argument("--only", default="", help="the wheels to build, if not all")
    parser.add_argument("--cann", default="true", help="unless true, all is all but CANN")
    options = parser.parse_args()
    try:
        if options.action == "jobs":
            hardware = options.hardware.replace(",", " ").split()
            matrices = jobs(hardware, options.only.split(), options.cann == "true")
            for name, matrix in matrices.items():
                print(f"{name}={json.dumps(matrix)}")
        else:
            for path, text in generated_files().items():
                path.write_text(text, encoding="utf-8")
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
