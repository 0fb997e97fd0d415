"""The release sessions, which put building, gating and publishing in order."""
