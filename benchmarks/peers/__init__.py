"""Other projects' kernels, timed beside ours."""
