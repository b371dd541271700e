"""Lookup tables, counting and hashing."""
