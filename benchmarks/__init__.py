"""The measurements behind the docs' figures. `python -m benchmarks --help` lists them."""
