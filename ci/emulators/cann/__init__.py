"""CANN without an NPU: its simulator in a container, and fakes of its compiler and toolkit."""
