"""Qwen3.5, and the other families whose linear attention is its gated delta layer."""
