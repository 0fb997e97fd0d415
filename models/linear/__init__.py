"""Every route that a matmul takes: dense or widened, on packed weights, and through experts."""

from ..patching.pickles import moved_names

__getattr__ = moved_names(__name__)
