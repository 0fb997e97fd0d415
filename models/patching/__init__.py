"""Replacing the forward of a module, and reading the call of a decoder."""
