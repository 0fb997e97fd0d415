"""Turning a transformers model's decoder layers into int8, in memory or as it is loaded."""

# First, since `import prefillkit` has arranged for this import to end by importing `quantizer`.
import transformers.modeling_utils  # noqa: F401
