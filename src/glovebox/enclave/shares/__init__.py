"""Hands large matrix products to untrusted workers, as random shares, and checks the answers."""
