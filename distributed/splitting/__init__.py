"""Adapters for transformers models. `family.Family` says what a new one must provide."""
