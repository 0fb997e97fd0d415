"""The vLLM integration. Private: vLLM reaches it through the entry point in `_prefillkit_vllm`."""
