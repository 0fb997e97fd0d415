"""`prefillkit bench --model`. It needs transformers."""
