"""Where a patched model that 0.2 pickled looks for its forwards."""

from .models.qwen3_5.norms import FusedGatedNorm, FusedMlp, FusedNorm  # noqa: F401
