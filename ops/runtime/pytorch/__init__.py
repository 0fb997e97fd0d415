"""What makes a C entry point a torch operator: checks, registration, autograd and replay."""
