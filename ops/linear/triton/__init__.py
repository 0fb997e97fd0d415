"""The packed Linear layers and experts on NVIDIA GPUs."""
