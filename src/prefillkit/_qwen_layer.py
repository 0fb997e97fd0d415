"""Where a patched model that 0.2 pickled looks for its forwards."""

from .models.qwen3_5.linear_attention import FusedForward  # noqa: F401
