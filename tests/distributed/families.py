"""For tests that run on each family."""

from importlib import import_module

import pytest
import transformers

from prefillkit.models.deepseek_v4 import OLDEST_TRANSFORMERS
from prefillkit.models.versions import series

LACKS_DEEPSEEK = series(transformers.__version__) < series(OLDEST_TRANSFORMERS)
REASON = f"DeepSeek-V4 needs transformers {OLDEST_TRANSFORMERS}"
needs_deepseek = pytest.mark.skipif(LACKS_DEEPSEEK, reason=REASON)
each_family = pytest.mark.parametrize(
    "name", ["qwen", pytest.param("deepseek", marks=needs_deepseek)]
)


def family(name):
    """The module that has its `build`, `stock` and `parallel`."""
    return import_module("tests.distributed." + {"qwen": "test_qwen3_5"}.get(name, name))
