"""Running the CPU library for another instruction set."""
