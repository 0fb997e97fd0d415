"""Running a text once for all that continue it: `forward_branches` and `PrefixCache`."""
