"""Making the sdist, the builder images and the wheels. docs/wheels.md describes it."""
