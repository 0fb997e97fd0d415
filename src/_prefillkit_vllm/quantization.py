"""`--quantization prefillkit_int8`. vLLM loads this for any model, so it loads no operator."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


class Int8Config(QuantizationConfig):  # type: ignore[misc]
    def get_name(self) -> str:
        return "prefillkit_int8"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Int8Config":
        raise ValueError("prefillkit_int8 rounds a float checkpoint as it loads; this one is not")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> object:
        from prefillkit._vllm.int8 import method_for

        return method_for(layer, prefix)
