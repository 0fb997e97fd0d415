"""DeepSeek-V4's multi-token prediction: its checkpoint, the draft, and speculative generation."""
