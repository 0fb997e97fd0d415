"""A whole model in each engine, timed in turns."""
