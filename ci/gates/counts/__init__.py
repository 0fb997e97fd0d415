"""Counts the work of patched models beside stock ones, on a GPU and an NPU that are imitated."""
