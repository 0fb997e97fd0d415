"""What the Triton kernels share. Only compiler.py and the kernels themselves import triton."""
