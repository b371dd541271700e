"""Trees with differential privacy. See docs/trees-private.md."""
