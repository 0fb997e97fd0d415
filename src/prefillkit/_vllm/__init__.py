"""The vLLM plugin. Private: vLLM reaches it through the entry point in `_prefillkit_vllm`."""
