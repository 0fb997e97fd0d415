"""Sending gated wheels to an index and to GitHub. docs/releasing.md describes it."""
