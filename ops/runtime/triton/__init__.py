"""What the Triton kernels share. compiler.py and exact.py import triton, and the rest do not."""
