"""The entry point that vLLM calls, in every process and whatever the model.

It lies outside the `prefillkit` package, whose import loads the operators. Until a worker builds a
model that the integration takes, it imports nothing from there. `prefillkit._vllm` has the rest.
"""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from .after_import import after_import

#: The oldest that is taken. In any other, each part must first agree with vLLM's own code.
TESTED_RELEASE = "0.32.0"
_ARCHITECTURES = (
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3NextForCausalLM",
)
# vLLM prints only the loggers below its own.
_logger = logging.getLogger("vllm.prefillkit")


def register() -> None:
    if obstacle := release_obstacle(_release()):
        # vLLM has not set up its logging yet, and until then Python prints only warnings.
        _logger.warning("prefillkit changes nothing, because %s", obstacle)
    else:
        after_import("vllm.model_executor.layers.quantization", _offer_int8)
        after_import("vllm.model_executor.model_loader.base_loader", _watch)


def _release() -> str:
    return getattr(sys.modules.get("vllm"), "__version__", "unknown").partition("+")[0]


def release_obstacle(release: str) -> str | None:
    given, least = ([*map(int, re.findall(r"\d+", r)[:2])] for r in (release, TESTED_RELEASE))
    return None if given >= least else f"vLLM is {release}, and it needs {TESTED_RELEASE} or later"


@contextmanager
def _or_else(consequence: str) -> Iterator[None]:
    """Whatever went wrong, vLLM can go on without us."""
    try:
        yield
    except Exception as error:
        _logger.warning("prefillkit %s, because of %r", consequence, error)


def _offer_int8(module: ModuleType) -> None:
    with _or_else("offers no int8"):
        config = import_module(".quantization", __name__).Int8Config
        module.register_quantization_config(config().get_name())(config)


def _watch(module: ModuleType) -> None:
    """Models are changed once built. `register_oot` would make another plugin's call to it fail."""
    with _or_else("changes nothing"):
        loader = module.BaseModelLoader
        if not hasattr(loader.create_model, "calls_prefillkit"):
            loader.create_model = _fusing(loader.create_model)


def _fusing(create_model: Callable[..., object]) -> Callable[..., object]:
    @wraps(create_model)
    def create(
        self: object, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
    ) -> object:
        fusion = None
        with _or_else("changes nothing"):
            # A draft model is not worth a second line.
            if model_config is vllm_config.model_config:
                fusion = _prepare(vllm_config)
        model = create_model(self, vllm_config, model_config, *args, **kwargs)
        if fusion:
            _logger.info("prefillkit %s", fusion.apply(model))
        return model

    vars(create)["calls_prefillkit"] = True
    return create


def _prepare(config: Any) -> Any:
    if (name := config.model_config.architecture) in _ARCHITECTURES:
        from prefillkit._vllm import fuse, policy

        is_tested = _release() == TESTED_RELEASE
        if not (obstacle := policy.obstacle(config, is_tested)):
            return fuse.Fusion(config, is_tested)
    else:
        obstacle = f"it was not tested with {name}"
    _logger.info("prefillkit changes nothing, because %s", obstacle)
    return None
