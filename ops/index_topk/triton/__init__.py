"""The indexer on NVIDIA GPUs."""
