"""What the Triton kernels share. Only compiler.py, exact.py and the kernels import triton."""
