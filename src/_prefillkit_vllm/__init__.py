"""The entry point that vLLM calls, in every process and whatever the model.

It lies outside the `prefillkit` package, whose import loads the operators. Until a worker builds a
model that the plugin takes, it imports nothing from there or from vLLM. `prefillkit._vllm` has the
rest.
"""

import logging
import sys
from functools import wraps
from types import ModuleType
from typing import Any

from .after_import import after_import

#: The hooks are internal to vLLM, so only the very release that the tests ran on is trusted.
TESTED_RELEASE = "0.32.0"
_ARCHITECTURES = (
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3NextForCausalLM",
)
_LOADER = "vllm.model_executor.model_loader.base_loader"
# vLLM prints only the loggers below its own.
_logger = logging.getLogger("vllm.prefillkit")


def register() -> None:
    release = getattr(sys.modules.get("vllm"), "__version__", "unknown")
    if obstacle := release_obstacle(release):
        # vLLM has not set up its logging yet, and until then Python prints only warnings.
        _logger.warning("prefillkit changes nothing, because %s", obstacle)
    else:
        after_import(_LOADER, _watch)


def release_obstacle(release: str) -> str | None:
    if release.partition("+")[0] == TESTED_RELEASE:
        return None
    return f"vLLM is {release}, and the plugin was tested with {TESTED_RELEASE}"


def _watch(module: ModuleType) -> None:
    """Models are changed once built. `register_oot` would make another plugin's call to it fail."""
    try:
        create_model = module.BaseModelLoader.create_model
    except AttributeError as error:
        _logger.warning("prefillkit changes nothing, because this vLLM was altered: %s", error)
        return
    if getattr(create_model, "calls_prefillkit", False):
        return

    @wraps(create_model)
    def create(
        self: object, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
    ) -> object:
        model = create_model(self, vllm_config, model_config, *args, **kwargs)
        # A draft model is not worth a second line.
        if model_config is vllm_config.model_config:
            _fuse(model, vllm_config)
        return model

    vars(create)["calls_prefillkit"] = True
    module.BaseModelLoader.create_model = create


def _fuse(model: Any, config: Any) -> None:
    if (name := type(model).__name__) not in _ARCHITECTURES:
        _logger.info("prefillkit changes nothing, because it was not tested with %s", name)
        return
    try:
        from prefillkit._vllm.fuse import Fusion

        fusion = Fusion(model, config)
        obstacle = fusion.obstacle()
    except Exception as error:
        # Nothing has changed yet, so whatever went wrong, the engine can go on without us.
        _logger.warning("prefillkit changes nothing, because of %r", error)
        return
    if obstacle:
        _logger.info("prefillkit changes nothing, because %s", obstacle)
    else:
        _logger.info("prefillkit %s", fusion.apply())
