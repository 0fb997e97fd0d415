"""DeepSeek-V4's multi-token prediction: its checkpoint, the draft, and speculative generation."""

#: This release rewrote the compressors and their cache, so that they take padding and roll back.
OLDEST_TRANSFORMERS = "5.26"
