"""The models and ranks that the benchmarks of context parallelism share."""
