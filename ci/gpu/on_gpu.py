"""The tasks of each step of hardware.py. It imports nothing that torch does not bring."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial

import torch

from ..gates.accuracy import judge
from ..gates.cases import Case, all_cases
from ..gates.cuda.cases import cuda_cases
from ..gates.cuda.triton_cases import triton_cases
from ..gates.targets import Target, targets_named
from .deepseek import deepseek_tasks
from .graphs import graph_cases
from .guards import first_use_tasks, slot_tasks
from .model import Sizes, model_tasks
from .tasks import LONG_SECONDS, Orders, Row, Task, serve, skipped
from .timings import first_timings, peer_timings
from .training import training_tasks
from .triton_timings import triton_timings


def _is_big(case: Case) -> bool:
    """A far layout spreads each tensor over 2^31 elements."""
    return case.large or bool(re.search(r"\bfar\b", case.name))


def _judged(case: Case, target: Target) -> Row:
    result = judge(case, case.prepare(), target)
    if _is_big(case) and "out of memory" in result.detail:
        return asdict(result) | skipped("this GPU has too little memory for some large cases")
    return asdict(result)


def case_tasks(cases: Iterable[Case], target: Target) -> list[Task]:
    """The operators take turns, so that a step that runs out of time has tried each of them."""
    seen = Counter[str]()

    def turn(case: Case) -> tuple[bool, int]:
        seen[case.operator] += 1
        return _is_big(case), seen[case.operator]

    return [
        Task(
            c.name,
            c.operator,
            partial(_judged, c, target),
            LONG_SECONDS if c.large else Task.seconds,
        )
        for c in sorted(cases, key=turn)
    ]


def tasks_of(step: str, target: Target) -> list[Task]:
    cases = [c for c in (*cuda_cases(), *all_cases()) if c.is_for("cuda")]
    in_triton = [case for case in (*triton_cases(), *all_cases()) if case.is_for("triton")]
    # The matrix differs from the rest only in size.
    small = [case for case in cases if not _is_big(case) and "/matrix/" not in case.name]
    gradients = [case for case in small if case.name.startswith("gradients/")]
    forward = case_tasks((case for case in small if case not in gradients), target)
    match step:
        case "first":
            return [*forward, *first_use_tasks(target, "cuda"), *first_timings(target.device)]
        case "graphs":
            return [*case_tasks(graph_cases(), target), *slot_tasks(target)]
        case "model":
            return [*case_tasks(gradients, target), *model_tasks(target, Sizes())]
        case "triton":
            timings = [*first_use_tasks(target, "triton"), *triton_timings(target.device)]
            return [*timings, *case_tasks((c for c in in_triton if not _is_big(c)), target)]
        case "deepseek":
            return list(deepseek_tasks(target))
        case "training":
            return list(training_tasks(target, Sizes(tokens=4096)))
        case "timings":
            return list(peer_timings(target.device))
        case "accuracy":
            return case_tasks([*cases, *filter(_is_big, in_triton)], target)
    return forward


def main(step: str, orders: str) -> None:
    (target,) = targets_named("cuda")
    # The models run as they would for a user.
    target.check_first_use(step in ("model", "deepseek", "training"))
    if step == "model":
        # As if flash-linear-attention were not installed. The `training` step runs with it.
        sys.modules["fla"] = None  # type: ignore[assignment]
    gpu, evidence = torch.cuda.get_device_name(), {target.name: target.evidence}
    print(f"{gpu}, torch {torch.__version__}, {target.backend.path}")
    tasks = tasks_of(step, target)
    serve(tasks, Orders(**json.loads(orders)), torch.cuda.synchronize, gpu=gpu, evidence=evidence)


if __name__ == "__main__":
    main(*sys.argv[1:])
