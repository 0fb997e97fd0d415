"""The check on a real GPU, which `python -m ci.gates.cuda.hardware` starts."""
