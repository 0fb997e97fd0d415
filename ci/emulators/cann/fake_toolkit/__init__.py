"""A fake of the CANN toolkit, which docker/fake-cann.Dockerfile installs."""
