"""Differentially private statistics and synthetic rows, from the enclave's noisy sums."""
