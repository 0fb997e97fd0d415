"""The hyper-connections on NVIDIA GPUs."""
