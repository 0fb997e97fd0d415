"""Emulators of hardware that run the shipped kernels: CUDA, Ascend, and other CPUs."""
