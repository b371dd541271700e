"""Expressions and Secrets, the base of all ops, programs and automatic differentiation."""
