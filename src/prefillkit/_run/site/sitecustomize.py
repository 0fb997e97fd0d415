"""Python imports this as it starts, in every process under `prefillkit run`."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType


def _on_transformers(module: ModuleType) -> None:
    from prefillkit._run.loading import patch_on_loading

    patch_on_loading(module.PreTrainedModel)


sys.path[:] = [path for path in sys.path if Path(path) != Path(__file__).parent]
# The program may start the Python of another environment.
if find_spec("_prefillkit_vllm"):
    from _prefillkit_vllm.after_import import after_import

    after_import("transformers.modeling_utils", _on_transformers)

# This file hides the environment's own.
if (spec := PathFinder.find_spec(__name__)) and spec.loader:
    sys.modules[__name__] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[__name__])
