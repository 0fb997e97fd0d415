"""What the config of a quantized model says."""

import re
from collections.abc import Sequence
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from ..plain_values import as_flag
from .matrices import Matrix

METHOD = "prefillkit_int8"
#: Raise it if a stored tensor or setting changes its meaning, and keep reading the earlier ones.
FORMAT_VERSION = 1


class Int8Config(QuantizationConfigMixin):
    """As `from_pretrained`'s `quantization_config`, it quantizes each weight as it is read.

    `int8_attention` is as in `quantize`. The other arguments are what a saved model's config holds.
    """

    __module__ = "prefillkit"

    def __init__(
        self,
        *,
        int8_attention: bool = True,
        quant_method: str = METHOD,
        format_version: int = FORMAT_VERSION,
        modules: list[str] | None = None,
        **unknown: object,
    ) -> None:
        if type(format_version) is not int or format_version < 1:
            raise ValueError(f"format_version is {format_version!r}, expected a positive integer")
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"this model is in version {format_version} of the int8 format, and this release "
                f"of prefillkit reads up to version {FORMAT_VERSION}: upgrade prefillkit"
            )
        if quant_method != METHOD:
            raise ValueError(f"quant_method is {quant_method!r}, expected {METHOD!r}")
        if unknown:
            raise ValueError(f"Int8Config has no setting {', '.join(unknown)}")
        is_list = isinstance(modules, list) and all(isinstance(name, str) for name in modules)
        if modules is not None and not is_list:
            raise ValueError(f"modules is {modules!r:.80}, expected a list of names")
        self.quant_method: Any = METHOD
        self.format_version = format_version
        self.int8_attention = as_flag("int8_attention", int8_attention)
        #: The int8 matrices, named within the decoder, so that a later release may choose others.
        self.modules = modules

    @classmethod
    def describing(cls, matrices: Sequence[Matrix]) -> "Int8Config":
        mixed = {_pattern(matrix) for matrix in matrices if not matrix.held}
        names = {m.name if _pattern(m) in mixed else _pattern(m) for m in matrices if m.held}
        return cls(modules=sorted(names))

    def holds(self, matrix: Matrix) -> bool:
        return matrix.name in (self.modules or ()) or _pattern(matrix) in (self.modules or ())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Int8Config) and vars(self) == vars(other)


def _pattern(matrix: Matrix) -> str:
    return re.sub(r"\b\d+\b", "*", matrix.name)
