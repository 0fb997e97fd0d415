"""Where a patched model that 0.2 pickled looks for its forwards."""

from .models.linear import Fp32Linear  # noqa: F401
