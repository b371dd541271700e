"""Secrets, the op registry, programs and automatic differentiation."""
