"""What operators' accuracy cases and workloads are made of. Only gates and benchmarks load it."""
